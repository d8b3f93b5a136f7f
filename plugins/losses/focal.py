"""Focal loss, -(1 - p_y)^gamma ln p_y: Equation 1 of Neo's MaxEnt abstract (AAAI 2024)."""

import math
from typing import Any

import torch
from torch import Tensor

import calkit

PRESETS = ("paper/maxent", *calkit.paper_presets())


class Focal(torch.nn.Module):
    """Cross-entropy that counts confident right answers less.

    `gamma` is 1 by default, and 2 for multi-label tasks, as in the MaxEnt authors' runs; 0 is
    cross-entropy. A paper preset adds their floor under p and their weighting of labels.
    """

    replayable = True

    def __init__(
        self, *, gamma: calkit.NonNegative | None = None, multilabel: bool = False, preset: str | None = None
    ) -> None:
        super().__init__()
        if preset is not None and preset not in PRESETS:
            raise calkit.InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
        self.gamma = gamma if gamma is not None else 2.0 if multilabel else 1.0
        self.multilabel = multilabel
        self.released = calkit.is_released(preset)

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel, weights)
        log_p = batch.log_likelihood
        # Below gamma = 1 the power has no finite slope at 0.
        doubt = (-log_p.expm1()).clamp(min=1e-30)
        if self.released:
            log_p = log_p.clamp(min=math.log(1e-7 if self.multilabel else 1e-8))
        if self.released and self.multilabel:
            log_p = log_p * _released_weights(batch)
        return -batch.mean(doubt**self.gamma * log_p)


def _released_weights(batch: calkit.nn.LabelledBatch) -> Tensor:
    """max(n+, n-) / n+ per label, times the label count, which turns the mean over labels into a sum."""
    positives = batch.labels.sum(0).to(batch.log_probs.dtype)
    negatives = batch.known.sum(0) - positives
    return len(positives) * torch.where(positives > 0, positives.maximum(negatives) / positives, 1)


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"focal": Focal}
