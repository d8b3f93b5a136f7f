"""What a calibrator is fitted on."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.nn.batch import Batch
from calkit.nn.context import Context, padded
from calkit.nn.copies import originals


@dataclass(frozen=True)
class Problem:
    """`calibration` and `train` are sorted indices; `labels` is [N], and -1 at every other node.

    A solver may leave tensors with a row per epoch in `history`.
    """

    context: Context
    calibration: Tensor
    train: Tensor
    labels: Tensor
    given_weights: Tensor | None = None
    user_weighted: bool = False  # if not, any weights only count copies
    history: dict[str, Tensor] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)

    @property
    def weights(self) -> Tensor | None:
        """[N] float32: how often each calibration node counts; None if once. Their mean is at least 1.

        A fit that was given weights and never read them is refused.
        """
        self.reads.add("weights")
        return self.given_weights

    def weights_at(self, rows: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[rows]

    def batch(self, rows: Tensor | None = None) -> Batch:
        return Batch(self.context, rows)

    def class_shares(self) -> Tensor:
        """[K] among the calibration nodes, where an absent class counts as half a node."""
        rows, classes = self.calibration.cpu(), self.context.logits.shape[1]
        weights = None if self.given_weights is None else self.given_weights.cpu()[rows].double()
        counts = torch.bincount(self.labels.cpu()[rows], weights, classes).double()
        counts[counts == 0] = 0.5
        return counts / counts.sum()

    def for_modules(self, edge_weights: bool) -> "Problem":
        """In `context.for_modules`."""
        context, weights = self.context.for_modules(edge_weights), self.given_weights
        if context is self.context:
            return self
        labels = padded(self.labels, len(context.logits), -1)
        weights = None if weights is None else padded(weights, len(labels), 0)
        return replace(self, context=context, labels=labels, given_weights=weights)

    def with_logits(self, logits: Tensor) -> "Problem":
        """The calibration rows alone, with these [rows, K] logits and no graph."""
        rows = torch.arange(len(logits), device=logits.device)
        labels, weights = self.labels[self.calibration], self.weights_at(self.calibration)
        return Problem(Context(None, logits), rows, rows[:0], labels, weights, self.user_weighted)

    def without_copies(self) -> "Problem":
        """One calibration node stands for all its copies, with their total weight.

        A fit that holds out some nodes would otherwise be judged on copies of those that it has seen.
        Copies of the classifier's training nodes are left out, since it has seen those.
        """
        original = originals(self.context, self.labels)
        if original is None:
            return self
        rows = self.calibration[~torch.isin(original[self.calibration], original[self.train])]
        if not len(rows):
            raise InputError(
                "Every calibration node is a copy of a training node, with its features and label."
            )
        own = self.weights_at(rows)
        totals = torch.bincount(original[rows].cpu(), None if own is None else own.cpu(), len(original))
        return replace(
            self, calibration=rows[original[rows] == rows], given_weights=totals.float().to(rows.device)
        )
