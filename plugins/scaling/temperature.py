"""The calibration rows in NumPy, from any device, and the exact temperature for them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from calkit import CalibrationWarning, Problem

# So many entries stay in the cache through all the steps of a pass.
_BLOCK = 1 << 16
_COLDEST = 1e-8
_FLAT = 100  # at so many times the logits' spread, a temperature leaves the probabilities uniform


@dataclass
class Sample:
    """Labelled logits in blocks of [classes, rows], so that a sum over classes adds whole vectors."""

    blocks: list[NDArray]
    labels: list[NDArray]
    weights: list[NDArray]

    @classmethod
    def of(cls, problem: Problem) -> Self:
        tensors = problem.context.logits, problem.labels, problem.calibration
        logits, labels, rows = (tensor.numpy(force=True) for tensor in tensors)
        step = max(_BLOCK // logits.shape[1], 64)
        parts = [rows[start : start + step] for start in range(0, len(rows), step)]
        given = None if problem.weights is None else problem.weights.numpy(force=True)
        weights = [np.ones(len(part), np.float32) if given is None else given[part] for part in parts]
        return cls([logits.take(part, 0).T.copy() for part in parts], [labels[p] for p in parts], weights)

    @cached_property
    def row_weights(self) -> NDArray:
        return np.concatenate(self.weights, dtype=np.float64)

    @cached_property
    def rows(self) -> float:
        """The number of rows, each counted by its weight."""
        return float(self.row_weights.sum())

    def mean(self, function: Callable[[NDArray], NDArray]) -> float:
        """The weighted mean of function(block), which has a number for each row."""
        return sum(float(function(b) @ w) for b, w in zip(self.blocks, self.weights, strict=True)) / self.rows

    @property
    def classes(self) -> int:
        return len(self.blocks[0])

    @cached_property
    def positions(self) -> list[NDArray]:
        """Where each row's label is in its flattened block."""
        return [labels * len(labels) + np.arange(len(labels)) for labels in self.labels]

    def at_labels(self, function: Callable[[NDArray], NDArray] = np.asarray) -> NDArray:
        """Each row's entry of function(block) at its label."""
        pairs = zip(self.blocks, self.positions, strict=True)
        return np.concatenate([function(block).take(positions) for block, positions in pairs])

    def map(self, function: Callable[[NDArray], NDArray]) -> Self:
        """Replace the blocks one at a time, so that the table is never held twice."""
        for index, block in enumerate(self.blocks):
            self.blocks[index] = function(block)
        return self


def _below_top(block: NDArray) -> NDArray:
    return block - block.max(0)


def softmax(block: NDArray) -> NDArray:
    odds = _below_top(block)
    np.exp(odds, out=odds)
    odds /= odds.sum(0)
    return odds


def fit_temperature(sample: Sample) -> float:
    """The T of least NLL. It shifts each row of `sample` so that its top logit is 0.

    With b = 1/T, dNLL/db = 0 says that the label's expected gap to the top logit equals its observed gap.
    """
    gaps, rows = -sample.map(_below_top).at_labels(), sample.rows
    spread = -sample.mean(lambda block: block.sum(0)) / sample.classes
    observed, hottest = float(gaps @ sample.row_weights) / rows, max(_FLAT * spread, 1)
    if not observed and spread:
        _warn(
            f"All {len(gaps)} calibration items are right, so the temperature is a guess. Use more of them."
        )
        # NLL would fall for ever with T. By the rule of succession, expect one mistake in rows + 2.
        margin = -sample.mean(lambda block: np.sort(block, 0)[-2])
        return _match_gap(sample, margin / (rows + 2), hottest=1) if margin else 1.0
    right, by_chance = sample.row_weights @ (gaps == 0), rows / sample.classes
    if observed >= spread or right < min(rows / 2, by_chance + 2 * math.sqrt(by_chance)):
        _warn(
            f"On the {len(gaps)} calibration items the classifier does no better than chance. "
            "Check that logits and labels have the same order of rows and of classes."
        )
    return hottest if observed >= spread else _match_gap(sample, observed, hottest)


def _warn(message: str) -> None:
    warnings.warn(message, CalibrationWarning, stacklevel=3)


def _match_gap(sample: Sample, target: float, hottest: float) -> float:
    """The T at which the expected gap is `target`: Newton's method on their logarithms, in a bracket."""
    low, high, point = math.log(_COLDEST), math.log(hottest), 0.0
    for _ in range(100):
        mean, variance = _gap_moments(sample, inverse := math.exp(-point))
        low, high = (point, high) if mean < target else (low, point)
        step = math.log(target / mean) * mean / (inverse * variance) if min(mean, variance) > 0 else math.inf
        if abs(step) < 1e-4:  # what is left after this step is about its square
            return math.exp(point + step)
        point += math.copysign(min(abs(step), 2), target - mean)
        if not low < point < high:
            point = (low + high) / 2
        if high - low < 1e-7:
            break
    return math.exp(point)


def _gap_moments(sample: Sample, inverse: float) -> tuple[float, float]:
    """The mean and variance of the gap to the top logit under softmax(inverse * z), averaged over rows."""
    mean = variance = 0.0
    for block, weights in zip(sample.blocks, sample.weights, strict=True):
        odds = block * inverse
        total = np.exp(odds, out=odds).sum(0)
        odds *= block
        first, second = odds.sum(0) / total, np.einsum("kr,kr->r", odds, block) / total
        mean -= float(first @ weights)
        variance += float((second - first * first) @ weights)
    return mean / sample.rows, variance / sample.rows
