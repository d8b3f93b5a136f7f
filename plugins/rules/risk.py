"""Thresholds at which a share of mistakes is below a bound, at a stated confidence (Learn then Test).

A threshold is certified if so few of the held-out nodes above it are mistakes that a true share over the
bound would give so few with a probability of at most 1 - confidence. Thresholds are tested in an order that
was fixed without those labels, and testing stops at the first failure, so no correction for their number is
needed.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc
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

    @property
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
    sizes = np.unique(np.geomspace(1, len(reference), int(math.log(len(reference), _STEP)) + 2).round())
    thresholds = reference[sizes.astype(int) - 1]
    held = probs[sample.rows].cpu().numpy()
    count, mistakes = (_at_or_above(each, thresholds) for each in (held, held[is_mistake.cpu().numpy()]))
    passed = test.passes(mistakes, count)
    start = _surest(reference, thresholds, len(held), test)
    last = start + np.append(passed[start:], False).argmin() - 1
    if last >= start:
        return float(thresholds[last]), None
    return math.inf, _enough(mistakes[start], count[start], len(held), test)


def _at_or_above(values: NDArray, thresholds: NDArray) -> NDArray:
    return len(values) - np.sort(values).searchsorted(thresholds)


def _surest(reference: NDArray, thresholds: NDArray, held: int, test: Test) -> int:
    """Where to start: the threshold that is likeliest to pass, if the probabilities are right.

    The very top would be a poor start, since it holds too few nodes to prove anything.
    """
    sizes = _at_or_above(reference, thresholds)
    share = np.cumsum(1 - reference)[sizes - 1] / sizes
    count = sizes * held / len(reference)
    # Square roots give counts of rare events the same spread; the 1 is for the test's whole numbers.
    room = np.sqrt(test.bound * count * (1 - share)) - np.sqrt((share * count + 1) * (1 - test.bound))
    return int(np.where(count >= min(test.fewest, count[-1]), room, -np.inf).argmax())


def _enough(mistakes: int, count: int, held: int, test: Test) -> int | None:
    """How many held-out nodes would pass, if mistakes stayed as common as they are."""
    if not held:
        return test.fewest
    passed = test.passes(np.round(mistakes * _GROWTH), np.floor(count * _GROWTH))
    return math.ceil(held * _GROWTH[passed.argmax()]) if passed.any() else None


def shortfall(held: int, needed: int | None) -> str:
    """The end of a summary."""
    if needed is None:
        return (
            f"Even the surest of the {held:,} held-out nodes are wrong too often, so more would hardly help."
        )
    return f"That would take about {needed:,} held-out nodes, and there are {held:,}."


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"
