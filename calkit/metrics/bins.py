"""Binned calibration errors, and what a perfectly calibrated model would score on the same bins."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

WIDTH_BINS = 15
COUNT_BINS = 10

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


def width_bin(probability: Floats) -> Integers:
    """Which of the equal-width bins each probability is in: 0 is in the first, 1 in the last."""
    index = (probability * WIDTH_BINS).astype(np.int64)
    return np.minimum(index, WIDTH_BINS - 1, out=index)


@dataclass
class Bins:
    """Forecasts put in groups, and the groups dealt to bins.

    A group of tied items that straddles a bin edge is shared in proportion, so row order never matters.
    """

    probability: Floats
    outcome: Flags
    group: Integers
    share: Floats
    """[bins, groups]: the part of each group that lies in each bin."""

    @classmethod
    def equal_width(cls, probability: Floats, outcome: Flags) -> Self:
        return cls(probability, outcome, width_bin(probability), np.eye(WIDTH_BINS))

    @classmethod
    def equal_mass(cls, probability: Floats, outcome: Flags) -> Self:
        """Bins of equal size, for probabilities in ascending order."""
        n = len(probability)
        cuts = np.arange(COUNT_BINS + 1) * n // COUNT_BINS
        # Only ties at a cut need a group of their own; whatever lies between two such runs is one group.
        at_cuts = probability[cuts[:-1]]
        ends = np.unique([*probability.searchsorted(at_cuts), *probability.searchsorted(at_cuts, "right"), n])
        sizes = np.diff(ends)
        return cls(probability, outcome, np.arange(len(sizes)).repeat(sizes), _shares(sizes, cuts))

    @classmethod
    def by_degree(cls, probability: Floats, outcome: Flags, degree: Integers) -> Self:
        """Bins of ceil(n / 10) nodes in order of degree, and a smaller last one, as in the GETS code."""
        n = len(degree)
        cuts = np.minimum(np.arange(COUNT_BINS + 1) * math.ceil(n / COUNT_BINS), n)
        counts = np.bincount(degree)
        rank = np.cumsum(counts > 0) - 1
        return cls(probability, outcome, rank[degree], _shares(counts[counts > 0], cuts))

    def group_sums(self, values: NDArray | None = None) -> NDArray:
        return np.bincount(self.group, values, self.share.shape[1])

    def sums(self, values: NDArray | None = None) -> Floats:
        """The sum of `values` in each bin, or its number of items."""
        return self.share @ self.group_sums(values)

    def gaps(self) -> Floats:
        """(n_b / n) |frequency - mean probability| of each bin. They add up to the ECE."""
        return np.abs(self.sums(self.outcome - self.probability)) / len(self.group)

    def largest_error(self) -> float:
        counts = self.sums()
        return (self.gaps()[counts > 0] / counts[counts > 0]).max() * len(self.group)

    def shuffled_gaps(self) -> tuple[Floats, Floats]:
        """The mean and variance of `gaps` if tied items were dealt out whole, in random order.

        A bin then draws from each group without replacement, and its sum is close to normal.
        """
        residual = self.outcome - self.probability
        count, total, squares = self.group_sums(), self.group_sums(residual), self.group_sums(residual**2)
        scatter = (squares - total**2 / count).clip(0) * count / (count - 1).clip(1)
        mean, variance = self.share @ total, (self.share * (1 - self.share)) @ scatter
        gap = np.array([_folded_normal_mean(*moments) for moments in zip(mean, variance, strict=True)])
        n = len(residual)
        return gap / n, (mean**2 + variance - gap**2).clip(0) / n**2

    def floor(self, *, shuffled: bool = False) -> float:
        """The mean ECE when every outcome is drawn with its stated probability."""
        p = self.probability
        hits, misses, variance = self.group_sums(p), self.group_sums(1 - p), self.group_sums(p * (1 - p))
        # An item that is shared counts with a fractional weight; one dealt at random counts whole.
        squared = self.share if shuffled else self.share**2
        total = 0.0
        for share, share_squared in zip(self.share, squared, strict=True):
            rare = hits if share @ hits < share @ misses else misses
            if (expected := share @ rare) > 1e-12:
                weight = share_squared @ rare / expected
                total += weight * _binomial_deviation(expected / weight, share_squared @ variance / weight**2)
        return total / len(p)


def _shares(sizes: Integers, cuts: Integers) -> Floats:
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
