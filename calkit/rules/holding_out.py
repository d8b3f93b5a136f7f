"""Which labelled nodes set a rule's threshold, and so are hidden from its calibrator."""

import math
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from calkit.calibration.examples import Examples
from calkit.errors import InputError
from calkit.nn.context import Context
from calkit.nn.copies import originals

_CHECK_VALUES = 1 << 16  # enough to notice other labels, and too few to give them away


@dataclass(frozen=True)
class HeldOut:
    """`rows` set the threshold. `hidden` are those and their copies; `seen` are the other labelled nodes."""

    rows: Tensor
    hidden: Tensor
    seen: Tensor

    def to(self, device: torch.device) -> "HeldOut":
        return HeldOut(self.rows.to(device), self.hidden.to(device), self.seen.to(device))

    def fits(self, nodes: int) -> bool:
        return not len(self.hidden) or int(self.hidden.max()) < nodes

    def reference(self, nodes: int, has_graph: bool) -> Tensor:
        """Rows whose scores say nothing of which nodes were held out.

        In a graph they are all that could have been. Independent rows say nothing of one another.
        """
        left_out = self.seen if has_graph else self.hidden
        is_kept = torch.ones(nodes, dtype=torch.bool, device=self.rows.device)
        kept = is_kept.index_fill_(0, left_out[left_out < nodes], False).nonzero()[:, 0]
        return kept if len(kept) else self.rows

    def unlabelled(self, nodes: int, has_graph: bool) -> float:
        count = nodes - len(self.seen) - len(self.hidden)
        return count if has_graph and count > 0 else math.inf


def label_check(labels: Tensor) -> int:
    """Tells whether the same rows of another graph are still the same nodes."""
    return xxhash.xxh3_64_intdigest(labels.cpu().numpy().tobytes()) % _CHECK_VALUES


def split(
    examples: Examples, given: Tensor | None, share: float, per_class: bool, seed: int
) -> tuple[Examples, HeldOut]:
    """What the calibrator is fitted on, and what is held out: the `given` nodes, or else a random `share`."""
    draws, original = torch.Generator().manual_seed(seed), _originals(examples)
    rows = examples.calibration if given is None else given[torch.isin(given, examples.calibration)]
    rows = _distinct(rows, original, examples.train)
    chances = None if examples.weights is None else _chances(examples, rows, per_class)
    if given is None:
        rows = rows[torch.randperm(len(rows), generator=draws)[: int(share * len(rows))].sort().values]
    hidden = rows
    if chances is not None:
        rows = rows[torch.rand(len(rows), generator=draws).to(rows.device) < chances[rows]]
        if given is None:
            # The calibrator keeps more of the light nodes than of the heavy ones, which weights must undo.
            left = (1 - share) / (1 - share * chances[original])
            hidden, examples = rows, replace(examples, weights=_at_least_one(examples, left))
    hidden = torch.isin(original, original[hidden]).nonzero()[:, 0]
    rest = examples.without(hidden)
    return rest, HeldOut(rows, hidden, torch.cat([rest.calibration, rest.train]).sort().values)


def _originals(examples: Examples) -> Tensor:
    original = None
    if examples.graph is not None and not examples.task.multilabel:
        original = originals(Context(examples.graph, examples.logits), examples.labels)
    return torch.arange(len(examples.labels), device=examples.labels.device) if original is None else original


def _distinct(rows: Tensor, original: Tensor, train: Tensor) -> Tensor:
    """One of each set of copies, since they are one observation; and no copy of a training node."""
    rows = rows[~torch.isin(original[rows], original[train])]
    first = torch.full_like(original, len(original)).scatter_reduce_(0, original[rows], rows, "amin")
    return rows[first[original[rows]] == rows]


def _chances(examples: Examples, rows: Tensor, per_class: bool) -> Tensor:
    """[N]: nodes that are kept in proportion to their weights are a plain sample of what those describe.

    A promise that is made class by class needs the proportions only within each class.
    """
    assert examples.weights is not None
    weights = examples.weights[rows]
    parts = examples.labels[rows] if per_class and not examples.task.multilabel else torch.zeros_like(rows)
    largest = weights.new_zeros(examples.logits.shape[1]).scatter_reduce_(0, parts, weights, "amax")
    return torch.zeros_like(examples.weights).index_copy_(0, rows, weights / largest[parts])


def _at_least_one(examples: Examples, factors: Tensor) -> Tensor:
    """The weights times `factors`, scaled so that none has shrunk: calibrators count on a mean of 1."""
    assert examples.weights is not None
    return examples.weights * factors / factors[examples.calibration].min()


def require_unseen(held_out: Tensor, seen: Tensor) -> None:
    if count := int(torch.isin(held_out, seen).sum()):
        raise InputError(
            f"The classifier or the calibrator was fitted on {count:,} of the held_out nodes, "
            "so they cannot set a threshold."
        )
