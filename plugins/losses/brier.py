"""The Brier score as a loss: a proper score, and so a control for the losses that are not."""

from typing import Any

import torch
from torch import Tensor

import calkit


class Brier(torch.nn.Module):
    """Squared distance between the probabilities and the one-hot label."""

    replayable = True

    def __init__(self, *, multilabel: bool = False) -> None:
        super().__init__()
        self.multilabel = multilabel

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel, weights)
        probs = batch.log_probs.exp()
        errors = probs - torch.zeros_like(probs).scatter_(-1, batch.labels[..., None], 1)
        # A label's two classes have the same squared error, and the usual binary score counts it once.
        return batch.mean(errors[..., 1].square() if self.multilabel else errors.square().sum(-1))


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"brier": Brier}
