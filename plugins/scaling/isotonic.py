"""Isotonic regression (Zadrozny and Elkan, KDD 2002): the best non-decreasing map of scores to frequencies.

With more than two classes, all share one map and each row is normalised (Zhang et al., ICML 2020).
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import calkit
from calkit import Batch, Context, Problem, Shapes
from calkit_plugins.scaling.temperature import Sample, fit_temperature

# A saved module has a fixed size. A fit to n items has about the cube root of n steps, so this is ample.
STEPS = 1024


class Staircase(torch.nn.Module):
    """Flat on each step, and straight between steps. `knots` has where each step starts and ends."""

    temperature: Tensor
    knots: Tensor
    heights: Tensor
    smoothing: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("knots", torch.zeros(2 * STEPS))
        self.register_buffer("heights", torch.zeros(2 * STEPS))
        self.register_buffer("smoothing", torch.zeros(()))

    def scores(self, logits: Tensor) -> Tensor:
        """What is mapped: the log-odds of the second of two classes, or else every log-probability."""
        return logits.diff() if logits.shape[1] == 2 else (logits / self.temperature).log_softmax(1)

    def height_at(self, scores: Tensor) -> Tensor:
        after = torch.bucketize(scores.contiguous(), self.knots).clamp_(1, len(self.knots) - 1)
        start, end = self.knots[after - 1], self.knots[after]
        along = ((scores - start) / (end - start)).nan_to_num_(0).clamp_(0, 1)
        return torch.lerp(self.heights[after - 1], self.heights[after], along)

    def forward(self, batch: Batch) -> Tensor:
        logits, classes = batch.logits, batch.logits.shape[1]
        if not self.smoothing:  # a label that no calibration item has is never fitted
            return logits
        mapped = self.height_at(self.scores(logits))
        mapped = torch.cat([1 - mapped, mapped], 1) if classes == 2 else mapped
        # The uniform part keeps every probability above 0, and the model's own orders the items on a step.
        fallback = ((logits / self.temperature).softmax(1) + 1 / classes) / 2
        return torch.lerp(mapped, fallback, self.smoothing).log_().log_softmax(1)


class IsotonicRegression(calkit.Calibrator):
    """A non-decreasing map of any shape. It needs a thousand items or so, and may change predictions."""

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return Staircase()

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        # Sorting holds several copies of the table, with 64-bit indices.
        return 10 * super().memory_needed(shapes, context)

    def solve(self, module: Staircase, problem: Problem) -> None:
        sample = Sample.of(problem)
        module.temperature.fill_(fit_temperature(sample))
        module.smoothing.fill_(1 / (sample.rows + 1))
        scores = module.scores(problem.context.logits[problem.calibration]).numpy(force=True)
        columns = np.arange(sample.classes)[-scores.shape[1] :]
        outcomes = np.concatenate(sample.labels)[:, None] == columns
        knots, heights = _steps(scores.ravel(), outcomes.ravel(), sample.row_weights.repeat(len(columns)))
        for buffer, values in ((module.knots, knots), (module.heights, heights)):
            buffer.copy_(torch.from_numpy(np.pad(values, (0, len(buffer) - len(values)), "edge")))


def _steps(scores: NDArray, outcomes: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """The first and last score of each step, and the height at each. Equal scores share a height."""
    from scipy.optimize import isotonic_regression

    counted = weights > 0
    distinct, position = np.unique(scores[counted], return_inverse=True)
    mass, hits = (np.bincount(position, terms[counted]) for terms in (weights, weights * outcomes))
    edges = isotonic_regression(hits / mass, weights=mass).blocks
    if len(edges) > STEPS + 1:
        edges = edges[np.linspace(0, len(edges) - 1, STEPS + 1).astype(int)]
    heights = np.add.reduceat(hits, edges[:-1]) / np.add.reduceat(mass, edges[:-1])
    return np.stack([distinct[edges[:-1]], distinct[edges[1:] - 1]], 1).ravel(), heights.repeat(2)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"isotonic": IsotonicRegression}
