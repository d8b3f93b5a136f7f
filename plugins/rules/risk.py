"""Thresholds at which a share of mistakes is below a bound, at a stated confidence (Learn then Test).

A threshold is certified if so few of the held-out nodes above it are mistakes that a true share over the
bound would give so few with a probability of at most 1 - confidence. Thresholds are tested in an order that
was fixed without those labels, and testing stops at the first failure, so no correction for their number is
needed.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from calkit.rules import Sample

_STEP = 1.01  # each threshold that is tried takes so many times as many nodes as the last
_GROWTH = 1.1 ** np.arange(1, 74)  # multiples of the held-out nodes, up to a thousand, that might suffice


@dataclass(frozen=True)
class Test:
    """`ratio` is the number of nodes that await a decision, for each held-out one."""

    bound: float
    confidence: float
    ratio: float = math.inf

    @classmethod
    def of(cls, bound: float, confidence: float, sample: Sample) -> "Test":
        """A handful of unlabelled nodes could never be vouched for, so they count as no fewer than these."""
        return cls(bound, confidence, max(sample.unlabelled / max(len(sample), 1), 1))

    def passes(self, mistakes: NDArray, count: NDArray) -> NDArray:
        """The binomial test, and one that allows for chance in a list of only `count * ratio` nodes."""
        from scipy.special import betainc

        mistakes, count = np.broadcast_arrays(mistakes, count)
        level = 1 - self.confidence
        passed = (mistakes < count) & (betainc(count - mistakes, mistakes + 1, 1 - self.bound) <= level)
        if math.isfinite(self.ratio):
            from scipy.stats import hypergeom

            seen, drawn = mistakes[passed], count[passed]
            listed = np.round(drawn * self.ratio)
            too_many = np.floor(self.bound * listed) + 1
            passed[passed] = hypergeom.cdf(seen, drawn + listed, seen + too_many, drawn) <= level
        return passed

    @cached_property
    def fewest(self) -> int:
        """With fewer nodes it fails, even if none is a mistake."""
        least = math.log1p(-self.confidence) / math.log1p(-self.bound)
        counts = np.unique(np.ceil(least * _STEP ** np.arange(1000)))
        return int(counts[self.passes(np.zeros(1), counts[counts <= 4 * least + 100]).argmax()])


def lowest_threshold(
    probs: Tensor, sample: Sample, is_mistake: Tensor, test: Test
) -> tuple[float, int | None]:
    """`probs` are all nodes' probabilities of being no mistake. Those at or above the threshold are taken.

    If none is certified it is infinite, and comes with about how many held-out nodes would be enough.
    """
    reference = np.sort(probs[sample.reference].cpu().numpy())[::-1]
    ranks = np.unique(np.geomspace(1, len(reference), int(math.log(len(reference), _STEP)) + 2).round())
    thresholds = reference[ranks.astype(int) - 1]
    held = probs[sample.rows].cpu().numpy()
    count, mistakes = (_at_or_above(each, thresholds) for each in (held, held[is_mistake.cpu().numpy()]))
    sizes = _at_or_above(reference, thresholds)
    # What the probabilities lead one to expect of the held-out nodes at each threshold.
    share, size = np.cumsum(1 - reference)[sizes - 1] / sizes, sizes * len(held) / len(reference)
    start = _surest(share, size, test)
    if certified := np.append(test.passes(mistakes[start:], count[start:]), False).argmin():
        return float(thresholds[start + certified - 1]), None
    # The 1 keeps a few mistakes, or none, from overruling the probabilities.
    share = (share * (mistakes + 1) / (share * count + 1)).clip(max=1)
    return math.inf, _enough(share, sizes / len(reference), len(held), test)


def _at_or_above(values: NDArray, thresholds: NDArray) -> NDArray:
    return len(values) - np.sort(values).searchsorted(thresholds)


def _surest(share: NDArray, count: NDArray, test: Test) -> int:
    """Where to start: the threshold that is likeliest to pass, with this `share` of mistakes among `count`.

    The very top would be a poor start, since it holds too few nodes to prove anything.
    """
    # Square roots give counts of rare events the same spread; the 1 is for the test's whole numbers.
    room = np.sqrt(test.bound * count * (1 - share)) - np.sqrt((share * count + 1) * (1 - test.bound))
    return int(np.where(count >= min(test.fewest, count[-1]), room, -np.inf).argmax())


def _enough(share: NDArray, volume: NDArray, held: int, test: Test) -> int | None:
    """How many held-out nodes would pass, if a threshold takes `volume` of them with `share` of mistakes."""
    for more in np.ceil(max(held, test.fewest) * _GROWTH):
        best = _surest(share, count := np.floor(more * volume), test)
        if test.passes(np.ceil(share * count)[best : best + 1], count[best]).all():
            return int(more)
    return None


def shortfall(held: int, needed: int | None) -> str:
    """The end of a summary."""
    if needed is None:
        return (
            f"Even the surest of the {held:,} held-out nodes are wrong too often, so more would hardly help."
        )
    return f"That would take about {needed:,} held-out nodes, and there are {held:,}."


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"
