"""A scorer that also decides."""

from typing import Any

import torch
from torch import Tensor

from calkit.calibration.file_format import SavedScorer
from calkit.calibration.prediction import Prediction
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.rules.candidates import Candidates, Certificate
from calkit.rules.request import Request
from calkit.rules.rule import Rule
from calkit.serving.arrivals import Arrivals
from calkit.serving.scorer import Details, Scorer
from calkit.serving.surroundings import Surroundings
from calkit.utils.torch_state import plain_torch


class RuleScorer(Scorer):
    """What a rule's `prepare` returns. The thresholds stay those that held on the prepared graph."""

    def __init__(self, rule: Rule, facts: SavedScorer, tables: dict[str, Tensor]) -> None:
        super().__init__(rule.calibrator, facts, tables)
        self.rule = rule

    @property
    def certificate(self) -> Certificate:
        return self.rule.certificate

    def decide(self, nodes: Any = None) -> Tensor:
        """The rule's `decide`, at these nodes of the graph."""
        return self.tables["chosen"].index_select(0, self._rows(nodes))

    def decide_new(
        self,
        logits: Any = None,
        *,
        probs: Any = None,
        features: Any = None,
        neighbours: Any = None,
        edge_weights: Any = None,
        groups: Any = None,
    ) -> Tensor:
        """The same for new nodes, with the arguments of `predict_new` and any `groups`."""
        with plain_torch(torch.device("cpu")):
            arrivals = self._arrivals(logits, probs, features, neighbours, edge_weights)
            request = Request(self._task, None, arrivals.scores.float(), None, None)
            request = request.with_groups(self.rule, groups, self.rule.fitted.group_names)
            details = self._details_of(arrivals)
            if self.rule.hops and self.rule.fitted.fingerprint is not None:
                rows = range(len(request.logits))
                return torch.stack([self._decided_around(arrivals, request, details, row) for row in rows])
            return self._chosen(request, details, blind=self.rule.fitted.fingerprint is not None)

    def under_prior(self, prior: Any) -> "RuleScorer":
        self.rule.require_prior_allowed(prior)
        return super().under_prior(prior)

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self.rule.stored(embed_labels=False)

    def _decided_around(self, arrivals: Arrivals, request: Request, details: Details, row: int) -> Tensor:
        edges_only = Arrivals(arrivals.scores, None, arrivals.owners, arrivals.neighbours, arrivals.weights)
        around = Surroundings.of(self._graph, edges_only, row, self.rule.hops or 0)
        scores = around.rows(self.tables["scores"], request.logits[row])
        groups = None if request.groups is None else around.rows(self.tables["groups"], request.groups[row])
        local = Request(self._task, around.graph, scores, None, None, None, groups, request.group_names)
        return self._chosen(
            local, {name: around.rows(t, details[name][row]) for name, t in self._outputs.items()}
        )[-1]

    def _chosen(self, request: Request, details: Details, blind: bool = False) -> Tensor:
        candidates = request.candidates(self.calibrator, Prediction(self._task, request.logits, details))
        if blind:
            candidates = _WithoutGraph(self.rule.name, candidates)
        return self.rule.chosen_among(candidates, self.certificate)


class _WithoutGraph(Candidates):
    """A rule that reads the graph, and does not say how far, must not decide as if there were none."""

    def __init__(self, name: str, candidates: Candidates) -> None:
        vars(self).update(vars(candidates), _name=name)

    @property
    def graph(self) -> Graph | None:  # type: ignore[override]
        raise InputError(
            f"With these options {vars(self)['_name']} cannot decide on new nodes, since it reads the graph "
            "beyond any stated number of hops. Add the nodes to the graph, and call prepare again."
        )
