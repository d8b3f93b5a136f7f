"""The usual loop: a step on the calibration nodes, then a pass to stop on the training ones."""

import copy
import math

import torch
from torch.nn import Module
from torch.nn.functional import cross_entropy

from benchmarks.harness import now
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
