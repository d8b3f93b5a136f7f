"""The usual loop: a step on the calibration nodes, then a pass to stop on the training ones."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy

from benchmarks.harness import Timed, now

if TYPE_CHECKING:
    from benchmarks.inputs import Job


def fit(model: Module, job: Job, epochs: int, lr: float, weight_decay: float) -> list[float]:
    """Returns each epoch's seconds. `model()` gives the calibrated logits and a penalty."""
    optimiser = torch.optim.Adam(model.parameters(), lr=lr, weight_decay=weight_decay, fused=True)
    train, calibration, _ = job.split
    best, kept, seconds = math.inf, model.state_dict(), []
    for _ in range(epochs):
        started = now()
        optimiser.zero_grad()
        logits, penalty = model.train()()
        (cross_entropy(logits[calibration], job.labels[calibration]) + penalty).backward()
        optimiser.step()
        with torch.no_grad():
            value = cross_entropy(model.eval()()[0][train], job.labels[train]).item()
        if value <= best:
            best, kept = value, copy.deepcopy(model.state_dict())
        seconds.append(now() - started)
    model.load_state_dict(kept)
    return seconds


def probs(model: Module) -> Tensor:
    with torch.no_grad():
        return model.eval()()[0].softmax(1)


def timed_fit(
    model: Module,
    job: Job,
    epochs: int,
    lr: float,
    weight_decay: float,
    summary: Callable[[list[float]], float],
) -> Timed:
    """The epochs' seconds in `summary`, and the probabilities of the first weights, which are restored."""
    start, expected = copy.deepcopy(model.state_dict()), probs(model)
    seconds = fit(model, job, epochs, lr, weight_decay)
    model.load_state_dict(start)
    return Timed(summary(seconds), expected)


def median_epoch(seconds: list[float], times: int = 1) -> float:
    """Without the first, which warms up."""
    return times * statistics.median(seconds[1:])
