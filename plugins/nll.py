"""The negative log-likelihood, or cross-entropy."""

from typing import Any

import torch
from torch import Tensor

import calkit


class NegativeLogLikelihood(torch.nn.Module):
    """Cross-entropy: the mean of -ln p of the true class."""

    def __init__(self, *, multilabel: bool = False) -> None:
        super().__init__()
        self.multilabel = multilabel

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel)
        return -batch.mean(batch.log_likelihood)


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"nll": NegativeLogLikelihood}
