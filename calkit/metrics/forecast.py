"""Scores of a yes-or-no forecast: "my answer is right", or "this label is positive"."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calkit.metrics.bins import Bins, Flags, Floats, Integers

_GRID = 2048


@dataclass
class Forecast:
    probability: Floats
    outcome: Flags
    degree: Integers | None = None

    @cached_property
    def ascending(self) -> tuple[Floats, Flags]:
        # Non-negative floats sort like their bits. Carrying the outcome as one more bit saves an argsort.
        keys = self.probability.view(np.uint64) << 1
        keys |= self.outcome
        keys.sort()
        return (keys >> 1).view(np.float64), (keys & 1).astype(bool)

    @cached_property
    def width_bins(self) -> Bins:
        return Bins.equal_width(self.probability, self.outcome)

    @cached_property
    def mass_bins(self) -> Bins:
        return Bins.equal_mass(*self.ascending)

    @cached_property
    def degree_bins(self) -> Bins:
        assert self.degree is not None
        return Bins.by_degree(self.probability, self.outcome, self.degree)

    def degree_gap_variance(self) -> float:
        """The population variance of the degree bins' gaps, averaged over the orders of tied nodes."""
        gaps, noise = self.degree_bins.shuffled_gaps()
        return gaps.var() + noise.mean() * (1 - 1 / len(gaps))

    def auroc(self) -> float | None:
        """The chance that a yes has a higher probability than a no; a tie counts half."""
        probability, outcome = self.ascending
        yes, no = probability[outcome], probability[~outcome]
        if not len(yes) or not len(no):
            return None
        return (no.searchsorted(yes).sum() + no.searchsorted(yes, "right").sum()) / (2 * len(yes) * len(no))

    def average_precision(self) -> float | None:
        """The precision among all items at least as probable as a yes, averaged over the yeses."""
        probability, outcome = self.ascending
        yes = probability[outcome]
        if not len(yes):
            return None
        return ((len(yes) - yes.searchsorted(yes)) / (len(outcome) - probability.searchsorted(yes))).mean()

    def smooth_ece(self) -> float:
        """The ECE under a reflected Gaussian kernel as wide as the result (Błasiok and Nakkiran, 2023)."""
        residual = self.outcome - self.probability
        cell = np.minimum((self.probability * _GRID).astype(np.int64), _GRID - 1)
        density = np.bincount(cell, residual, _GRID) / len(residual)
        # Mirrored, the density is periodic, so that smoothing is a product of spectra.
        spectrum = np.fft.rfft(np.concatenate([density, density[::-1]]))
        decay = -0.5 * (np.pi * np.arange(len(spectrum))) ** 2
        low, high = 0.0, 1.0
        for _ in range(20):
            width = (low + high) / 2
            error = np.abs(np.fft.irfft(spectrum * np.exp((decay * width**2).clip(-50)))).sum() / 2
            low, high = (width, high) if error > width else (low, width)
        return error
