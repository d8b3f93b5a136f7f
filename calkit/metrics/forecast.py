"""Scores of a yes-or-no forecast: "my answer is right", or "this label is positive"."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from calkit.metrics.bins import Bins, Flags, Floats, Integers, weighted

_GRID = 2048


@dataclass
class _Sorted:
    """Probabilities in ascending order, and their weights."""

    values: Floats
    weights: Floats | None

    @property
    def total(self) -> float:
        return len(self.values) if self.weights is None else self.weights.sum()

    def weight_above(self, thresholds: Floats, side: Literal["left", "right"]) -> NDArray:
        """The weight of the values above each threshold; from the left, those equal to it count too."""
        count = len(self.values) - self.values.searchsorted(thresholds, side)
        return count if self.weights is None else np.append(0, self.weights[::-1].cumsum())[count]


@dataclass
class Forecast:
    probability: Floats
    outcome: Flags
    weights: Floats | None = None
    degree: Integers | None = None

    @cached_property
    def total(self) -> float:
        return len(self.outcome) if self.weights is None else self.weights.sum()

    @cached_property
    def ascending(self) -> tuple[Floats, Flags, Floats | None]:
        if self.weights is not None:
            order = self.probability.argsort()
            return self.probability[order], self.outcome[order], self.weights[order]
        # Non-negative floats sort like their bits. Carrying the outcome as one more bit saves an argsort.
        keys = self.probability.view(np.uint64) << 1
        keys |= self.outcome
        keys.sort()
        return (keys >> 1).view(np.float64), (keys & 1).astype(bool), None

    @cached_property
    def width_bins(self) -> Bins:
        return Bins.equal_width(self.probability, self.outcome, self.weights)

    @cached_property
    def mass_bins(self) -> Bins:
        return Bins.equal_mass(*self.ascending)

    @cached_property
    def fine_bins(self) -> Bins:
        return Bins.fine_at_ends(*self.ascending)

    @cached_property
    def degree_bins(self) -> Bins:
        assert self.degree is not None
        return Bins.by_degree(self.probability, self.outcome, self.weights, self.degree)

    def degree_gap_variance(self) -> float:
        """The population variance of the degree bins' gaps, averaged over the orders of tied nodes."""
        gaps, noise = self.degree_bins.shuffled_gaps
        return gaps.var() + noise.mean() * (1 - 1 / len(gaps))

    @cached_property
    def _yes(self) -> _Sorted:
        return self._sorted(self.ascending[1])

    @cached_property
    def _no(self) -> _Sorted:
        return self._sorted(~self.ascending[1])

    def _sorted(self, chosen: Flags) -> _Sorted:
        probability, _, weights = self.ascending
        return _Sorted(probability.compress(chosen), None if weights is None else weights.compress(chosen))

    @cached_property
    def _no_from_each_yes(self) -> NDArray:
        """For each yes, the weight of the noes that are at least as probable."""
        return self._no.weight_above(self._yes.values, "left")

    @cached_property
    def auroc(self) -> float | None:
        """The chance that a yes has a higher probability than a no; a tie counts half."""
        yes, no = self._yes, self._no
        if not len(yes.values) or not len(no.values):
            return None
        ahead = (self._no_from_each_yes + no.weight_above(yes.values, "right")) / 2
        return max(1 - np.average(ahead, weights=yes.weights) / no.total, 0)

    @cached_property
    def average_precision(self) -> float | None:
        """The precision among all items at least as probable as a yes, averaged over the yeses."""
        yes = self._yes
        if not len(yes.values):
            return None
        found = yes.weight_above(yes.values, "left")
        return np.average(found / (found + self._no_from_each_yes), weights=yes.weights)

    def smooth_ece(self) -> float:
        """The ECE under a reflected Gaussian kernel as wide as the result (Błasiok and Nakkiran, 2023)."""
        residual = self.outcome - self.probability
        cell = np.minimum((self.probability * _GRID).astype(np.int64), _GRID - 1)
        density = np.bincount(cell, weighted(residual, self.weights), _GRID) / self.total
        # Mirrored, the density is periodic, so that smoothing is a product of spectra.
        spectrum = np.fft.rfft(np.concatenate([density, density[::-1]]))
        decay = -0.5 * (np.pi * np.arange(len(spectrum))) ** 2
        low, high = 0.0, 1.0
        for _ in range(20):
            width = (low + high) / 2
            error = np.abs(np.fft.irfft(spectrum * np.exp((decay * width**2).clip(-50)))).sum() / 2
            low, high = (width, high) if error > width else (low, width)
        return error
