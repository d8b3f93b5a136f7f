"""The classifier's test scores over its epochs. They are only drawn: nothing is chosen by them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

EVERY = 5
SCORES = ("accuracy", "map", "nll", "ece")


@dataclass
class LearningCurves:
    """An `on_epoch` callback. `score(module)` gives the scores on each test set."""

    score: Callable[[torch.nn.Module], dict[str, dict[str, float]]]
    curves: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __call__(self, epoch: int, module: torch.nn.Module) -> None:
        if epoch > 1 and epoch % EVERY:
            return
        training = module.training
        with torch.no_grad():
            by_shift = self.score(module.eval())
        module.train(training)
        for shift, scores in by_shift.items():
            curve = self.curves.setdefault(shift, {"shift": shift})
            for key, value in {"epoch": epoch, **scores}.items():
                curve.setdefault(key, []).append(value)
