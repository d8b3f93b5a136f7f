"""Label smoothing: the simplest way to lower confidence, and so a control for focal and MaxEnt."""

from typing import Any

import torch
from torch import Tensor

import calkit


class LabelSmoothing(torch.nn.Module):
    """Cross-entropy against a label that is mixed with `epsilon` of the uniform distribution."""

    replayable = True

    def __init__(self, *, epsilon: calkit.Rate = 0.1, multilabel: bool = False) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.multilabel = multilabel

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel, weights)
        return -batch.mean(batch.log_likelihood.lerp(batch.log_probs.mean(-1), self.epsilon))


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"label_smoothing": LabelSmoothing}
