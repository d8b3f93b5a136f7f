"""The negative log-likelihood, or cross-entropy."""

from typing import Any

import torch
from torch import Tensor

import calkit


class NegativeLogLikelihood(torch.nn.Module):
    """Cross-entropy: the mean of -ln p of the true class."""

    replayable = True

    def __init__(self, *, multilabel: bool = False) -> None:
        super().__init__()
        self.multilabel = multilabel

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None and not self.multilabel and _are_class_numbers(labels, logits):
            # torch does not vectorise along a short last axis, so few classes go first.
            operands = (logits.T[None], labels[None]) if logits.shape[1] < 16 else (logits, labels)
            return torch.nn.functional.cross_entropy(*operands)
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel, weights)
        return -batch.mean(batch.log_likelihood)


def _are_class_numbers(labels: Tensor, logits: Tensor) -> bool:
    """Whether torch's own loss, which takes a third of the ops, applies as it is."""
    if not (isinstance(labels, Tensor) and isinstance(logits, Tensor) and labels.is_cpu and labels.numel()):
        return False
    if labels.dtype != torch.int64 or logits.dtype != torch.float32:
        return False
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        return False
    # Unsigned, a missing label is huge. A replay repeats no NumPy, so it does not check the labels again.
    return logits.shape[1] > max(1, labels.numpy().view("uint64").max())


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"nll": NegativeLogLikelihood}
