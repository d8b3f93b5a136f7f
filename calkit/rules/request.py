"""The arguments of a rule's `apply`, checked, and the held-out nodes among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples, checked_rows
from calkit.calibration.prediction import Prediction
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import Pairs
from calkit.metrics.groups import group_codes
from calkit.rules.candidates import Candidates
from calkit.rules.holding_out import HeldOut, label_check, require_unseen, split
from calkit.task import Task
from calkit.utils import checks, frames

if TYPE_CHECKING:
    from calkit.rules.rule import Rule


def with_held_out(
    task: Task, logits: Any, probs: Any, calibration: Any, train: Any, held_out: Any
) -> tuple[Tensor, Tensor]:
    """The calibration nodes with the held-out ones among them, and the held-out ones."""
    scores, given = task.read_scores(logits, probs), logits if probs is None else probs
    calibration, held_out = (
        _nodes(given, scores, name, nodes)
        for name, nodes in (("calibration", calibration), ("held_out", held_out))
    )
    if train is not None:
        require_unseen(held_out, _nodes(given, scores, "train", train, allow_empty=True))
    return torch.cat([calibration, held_out]).unique(), held_out


def _nodes(given: Any, scores: Tensor, name: str, nodes: Any, allow_empty: bool = False) -> Tensor:
    (nodes,) = frames.aligned_nodes(given, **{name: nodes})
    return checks.as_nodes(nodes, len(scores), name, allow_empty=allow_empty).to(scores.device)


@dataclass(frozen=True)
class Request:
    task: Task
    graph: Graph | None
    logits: Tensor
    train: Tensor | None
    known: Tensor | None
    given: Any = None  # the scores as they came, whose pandas index the other arguments are joined to
    groups: Tensor | None = None
    group_names: Sequence[str] = ()
    pairs: Pairs | None = None  # to a rule they are independent rows, with no `graph`

    @staticmethod
    def of(
        rule: "Rule", graph: Any, logits: Any, probs: Any, train: Any, known: Any, pairs: Any
    ) -> "Request":
        fitted, given = rule.calibrator.fitted, logits if probs is None else probs
        # In float32 as in the fit, or rounding could move a node across the threshold.
        scores = fitted.task.read_scores(logits, probs).float()
        had_graph = rule.fitted.fingerprint is not None
        graph, links = checked_rows(graph, pairs, scores, given)
        (known,) = frames.aligned(given, known=known)
        if had_graph and pairs is not None:
            raise InputError(f"{rule.name} was fitted on nodes, so it cannot decide on pairs.")
        if had_graph and graph is None:
            raise InputError(
                f"{rule.name} was fitted with a graph, and needs it to tell whether its threshold holds. "
                "Pass it (--edges), or fit without one if the rows are independent."
            )
        if train is not None:
            train = _nodes(given, scores, "train", train, allow_empty=True)
        if known is not None and fitted.task.multilabel:
            known = fitted.task.read_labels(known, None, *scores.shape).to(scores.device)
        elif known is not None:
            known = fitted.contexts(graph, scores, train, known, links)[0].known
        return Request(fitted.task, graph if had_graph else None, scores, train, known, given, pairs=links)

    def with_groups_here(self, rule: "Rule", groups: Any) -> Self:
        """On the graph that was fitted, the groups are remembered."""
        state = rule.fitted
        if groups is None and state.groups is not None and state.has_same_nodes(self.graph):
            return replace(self, groups=state.groups.to(self.logits.device), group_names=state.group_names)
        return self.with_groups(rule, groups, state.group_names)

    def with_groups(self, rule: "Rule", groups: Any, earlier: list[str]) -> Self:
        """Groups keep their `earlier` numbers, and new ones come after those."""
        rule.require_groups(groups is not None)
        if groups is None:
            return self
        (groups,) = frames.aligned(self.given, groups=groups)
        found, codes = group_codes(groups, len(self.logits))
        places = {name: place for place, name in enumerate(earlier)}
        numbers = torch.tensor([places.setdefault(str(name), len(places)) for name in found])
        numbers = numbers[checks.as_integers(codes, "groups")].to(self.logits.device)
        return replace(self, groups=numbers, group_names=list(places))

    def held_out(self, rule: "Rule", named: Any) -> tuple[HeldOut | None, Tensor | None]:
        """The held-out nodes here and their labels, as far as each can be told."""
        state, device = rule.fitted, self.logits.device
        if named is not None:
            return self._named(rule, _nodes(self.given, self.logits, "held_out", named))
        held = state.held.to(device)
        if state.fingerprint is None or not held.fits(len(self.logits)):
            return None, None
        labels = None if self.known is None else self.known[held.rows]
        if labels is not None and label_check(labels) == state.label_check:
            return held, labels
        if not state.has_same_nodes(self.graph):
            return held if state.has_same_edges(self.graph) else None, None
        if labels is not None and not self.task.multilabel and (labels >= 0).all():
            return held, labels  # some have been corrected
        return held, None if state.labels is None else state.labels.to(device)

    def _named(self, rule: "Rule", rows: Tensor) -> tuple[HeldOut, Tensor]:
        if self.known is None:
            raise InputError("The held_out nodes need their labels. Pass them in known= (--known).")
        labels = self.known
        self.task.read_labels(labels, rows, *self.logits.shape)
        train = rows[:0] if self.train is None else self.train
        require_unseen(rows, train)
        if rule.fitted.has_same_nodes(self.graph):
            require_unseen(rows, rule.fitted.held.seen.to(rows.device))
        labelled = (labels.view(len(labels), -1) >= 0).any(1).index_fill_(0, train, False).nonzero()[:, 0]
        examples = Examples(self.task, self.graph, self.logits, labels, labelled, train, None)
        held = split(examples, rows, rule.hold_out, rule.per_class, rule.seed)[1]
        return held, labels[held.rows]

    def require_labels(
        self, rule: "Rule", held: HeldOut | None, labels: Tensor | None
    ) -> tuple[HeldOut, Tensor]:
        if held is not None and labels is not None:
            return held, labels
        same = rule.fitted.has_same_nodes(self.graph)
        change = "The predictions have changed" if same else "This is not the graph that it was fitted on"
        raise InputError(
            f"{change}, so {rule.name} must set its threshold again, and needs the labels of its "
            f"{len(rule.held_out):,} held-out nodes. Pass them among known= (--known). If the nodes have "
            "other numbers here, or to use fresh ones, also name them as held_out= (--held-out)."
        )

    def without(self, held: HeldOut | None) -> Self:
        if held is None or self.known is None:
            return self
        return replace(self, known=self.known.index_fill(0, held.hidden, checks.UNKNOWN))

    def predict(self, model: Calibrator, prior: Any = None) -> Prediction:
        graph = self.pairs.graph if self.pairs else self.graph
        return model.predict(
            graph, self.logits, train=self.train, known=self.known, prior=prior, pairs=self.pairs
        )

    def candidates(self, model: Calibrator, prediction: Prediction | None = None) -> Candidates:
        names = model.metadata.get("class_names") or list(map(str, range(self.logits.shape[1])))
        prediction = prediction or self.predict(model)
        return Candidates(prediction, self.graph, self.logits, names, self.groups, self.group_names)
