"""Binned calibration errors, and what a perfectly calibrated model would score on the same bins."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

WIDTH_BINS = 15
COUNT_BINS = 10
# Tenths, with the outer two split at 5%, 2%, 1% and so on, where a rare class has its probabilities.
_LOW_EDGES = np.array([0, 1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4])
POSITIVE_EDGES = np.concatenate([_LOW_EDGES, [0.5], (1 - _LOW_EDGES[::-1]).round(4)])
_WHOLE_BINS = np.eye(WIDTH_BINS)

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


def width_bin(probability: Floats) -> Integers:
    """Which of the equal-width bins each probability is in: 0 is in the first, 1 in the last."""
    index = (probability * WIDTH_BINS).astype(np.int64)
    return np.minimum(index, WIDTH_BINS - 1, out=index)


def weighted(values: NDArray, weights: Floats | None) -> NDArray:
    return values if weights is None else values * weights


@dataclass
class Bins:
    """Forecasts put in groups, and the groups dealt to bins.

    A group of tied items that straddles a bin edge is shared in proportion, so row order never matters.
    """

    probability: Floats
    outcome: Flags
    weights: Floats | None
    group: Integers
    share: Floats
    """[bins, groups]: the part of each group that lies in each bin."""

    @classmethod
    def equal_width(cls, probability: Floats, outcome: Flags, weights: Floats | None) -> Self:
        return cls(probability, outcome, weights, width_bin(probability), _WHOLE_BINS)

    @classmethod
    def fine_at_ends(cls, probability: Floats, outcome: Flags, weights: Floats | None) -> Self:
        """The bins between `POSITIVE_EDGES`, for probabilities in ascending order."""
        sizes = np.diff([*probability.searchsorted(POSITIVE_EDGES[:-1]), len(probability)])
        return cls(probability, outcome, weights, np.arange(len(sizes)).repeat(sizes), np.eye(len(sizes)))

    @classmethod
    def equal_mass(cls, probability: Floats, outcome: Flags, weights: Floats | None) -> Self:
        """Bins of equal size, for probabilities in ascending order."""
        n = len(probability)
        rows, row_weight = _as_rows(weights, n)
        cuts: NDArray = np.arange(COUNT_BINS + 1) * rows // COUNT_BINS * row_weight
        first = cuts[:-1] if weights is None else weights.cumsum()[:-1].searchsorted(cuts[:-1], "right")
        # Only ties at a cut need a group of their own; whatever lies between two such runs is one group.
        at_cuts = probability[first]
        ends = np.unique([*probability.searchsorted(at_cuts), *probability.searchsorted(at_cuts, "right"), n])
        group = np.arange(len(ends) - 1).repeat(np.diff(ends))
        sizes = np.diff(ends) if weights is None else np.add.reduceat(weights, ends[:-1])
        return cls(probability, outcome, weights, group, _shares(sizes, cuts))

    @classmethod
    def by_degree(cls, probability: Floats, outcome: Flags, weights: Floats | None, degree: Integers) -> Self:
        """Bins of ceil(n / 10) nodes in order of degree, and a smaller last one, as in the GETS code."""
        rows, row_weight = _as_rows(weights, len(degree))
        cuts = np.minimum(np.arange(COUNT_BINS + 1) * math.ceil(rows / COUNT_BINS), rows) * row_weight
        sizes = np.bincount(degree, weights)
        rank = np.cumsum(sizes > 0) - 1
        return cls(probability, outcome, weights, rank[degree], _shares(sizes[sizes > 0], cuts))

    @property
    def total(self) -> float:
        return len(self.group) if self.weights is None else self.weights.sum()

    @cached_property
    def row_weight(self) -> float:
        return _as_rows(self.weights, len(self.group))[1]

    def group_sums(self, values: NDArray | None = None) -> NDArray:
        terms = self.weights if values is None else weighted(values, self.weights)
        return np.bincount(self.group, terms, self.share.shape[1])

    def sums(self, values: NDArray | None = None) -> Floats:
        """The weighted sum of `values` in each bin, or its weight."""
        return self.share @ self.group_sums(values)

    @cached_property
    def gaps(self) -> Floats:
        """(n_b / n) |frequency - mean probability| of each bin. They add up to the ECE."""
        return np.abs(self.sums(self.outcome - self.probability)) / self.total

    def largest_error(self) -> float:
        counts = self.sums()
        return (self.gaps[counts > 0] / counts[counts > 0]).max() * self.total

    @cached_property
    def shuffled_gaps(self) -> tuple[Floats, Floats]:
        """The mean and variance of `gaps` if tied rows were dealt out whole, in random order.

        A bin then draws from each group without replacement, and its sum is close to normal.
        """
        residual = self.outcome - self.probability
        count, total, squares = (self.group_sums(x) / self.row_weight for x in (None, residual, residual**2))
        scatter = (squares - total**2 / count).clip(0) * count / (count - 1).clip(1)
        mean, variance = self.share @ total, (self.share * (1 - self.share)) @ scatter
        gap = np.array([_folded_normal_mean(*moments) for moments in zip(mean, variance, strict=True)])
        n = self.total / self.row_weight
        return gap / n, (mean**2 + variance - gap**2).clip(0) / n**2

    def floor(self, *, shuffled: bool = False) -> float:
        """The mean ECE when every outcome is drawn with its stated probability. A row is one draw."""
        p, q = self.probability, 1 - self.probability
        hits, misses, variance = self.group_sums(p), self.group_sums(q), self.group_sums(p * q)
        # A row that is shared counts with a fractional weight; one dealt at random counts whole.
        squared = self._draw_weights()[:, None] * self.share**2
        if shuffled:
            squared += self.row_weight * self.share * (1 - self.share)
        on_hits = self.share @ hits < self.share @ misses
        rare = np.where(on_hits[:, None], hits, misses)
        moments = (self.share * rare).sum(1), (squared * rare).sum(1), squared @ variance
        total = 0.0
        for expected, rare_squared, spread in zip(*(each.tolist() for each in moments), strict=True):
            if expected > 1e-12 and (weight := rare_squared / expected) > 0:
                total += weight * _binomial_deviation(expected / weight, spread / weight**2)
        return total / self.total

    def _draw_weights(self) -> Floats:
        """The typical weight of the rows that each bin's noise comes from.

        Each row counts by its squared residual. A plain mean would be wrong for weights that depend on the
        label: where negatives are undersampled, the noise still comes from the light positives.
        """
        if self.weights is None:
            return np.ones(len(self.share))
        squares = (self.outcome - self.probability) ** 2
        return self.sums(squares * self.weights) / self.sums(squares).clip(np.finfo(float).tiny)


def _as_rows(weights: Floats | None, n: int) -> tuple[int, float]:
    """How many repeated rows the weights stand for, and the weight of one: about that of the lightest.

    Bins of equal size end between such rows, so that the scale of the weights does not matter.
    """
    if weights is None:
        return n, 1
    total = weights.sum()
    # The cap keeps the count within an integer, and the 0.001 keeps rounding from taking a row away.
    rows = int(total / max(weights.min(), total * 1e-12) + 0.001)
    return rows, total / rows


def _shares(sizes: NDArray, cuts: NDArray) -> Floats:
    """How groups of these sizes, laid end to end, overlap the bins between `cuts`."""
    starts = np.cumsum(sizes) - sizes
    return np.diff((cuts[:, None] - starts).clip(0, sizes), axis=0) / sizes


def _folded_normal_mean(mean: float, variance: float) -> float:
    """E|X| for a normal X."""
    if variance <= 0:
        return abs(mean)
    scale = math.sqrt(2 * variance)
    return scale / math.sqrt(math.pi) * math.exp(-((mean / scale) ** 2)) + mean * math.erf(mean / scale)


def _binomial_deviation(mean: float, variance: float) -> float:
    """E|X - mean| for the binomial with these two moments, by de Moivre's formula.

    A normal would be too high in confident bins, where less than one mistake is expected.
    """
    p = min(max(1 - variance / mean, 1e-7), 1 - 1e-12)
    trials, k = mean / p, math.floor(mean) + 1
    log_ways = math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1)
    return 2 * k * math.exp(log_ways + k * math.log(p) + (trials - k + 1) * math.log1p(-p))
