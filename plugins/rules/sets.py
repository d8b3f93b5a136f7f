"""Conformal prediction sets: the classes whose score is at most a threshold q.

With n held-out nodes, q is the least score at which (the number that are missed + 1) / (n + 1) is at most
1 - coverage. With several labels a node counts by the share of its true labels that are missed (conformal
risk control). Each class, degree band or group can have a q of its own.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import calkit
from calkit import Count, Graph, InputError, NonNegative, Rate
from calkit.rules import Candidates, Certificate, Sample, Share
from calkit_plugins.rules.risk import percent, shortfall
from calkit_plugins.rules.scores import aps, lac, neighbour_mean
from calkit_plugins.rules.similar import similar_nodes

_ROUNDING = 1e-9  # so that 20 * (1 - 0.95) counts as 1
_NEIGHBOURS = {"daps": 1 / 2, "snaps": 1 / 3}  # their weights in TorchCP
_PARTS = {"class": "classes", "degree": "degree bands", "group": "groups"}


class Sets(calkit.Rule):
    """Gives each node a set of classes that holds its true class with the probability `coverage`."""

    coverage: Share = 0.95
    by: Literal["class", "degree", "group"] | None = None
    score: Literal["lac", "aps", "raps", "daps", "snaps"] = "lac"
    allow_empty: bool = False
    bands: Count = 4
    randomised: bool = True
    penalty: NonNegative = 0.01
    free_ranks: Count = 1
    neighbours: Rate | None = None
    similar: Rate = 1 / 3

    def validate(self) -> None:
        if self.score == "snaps" and self._neighbours + self.similar > 1:
            raise InputError("The weights neighbours and similar must sum to at most 1.")

    @property
    def promise(self) -> dict[str, float]:
        return {"coverage": self.coverage}

    @property
    def needs_groups(self) -> bool:
        return self.by == "group"

    @property
    def per_class(self) -> bool:
        return self.by == "class"

    @property
    def hops(self) -> int | None:
        """The most similar nodes may be anywhere."""
        return None if self.score == "snaps" else int(bool(self._neighbours) or self.by == "degree")

    @property
    def _neighbours(self) -> float:
        return _NEIGHBOURS.get(self.score, 0) if self.neighbours is None else self.neighbours

    def scores(self, candidates: Candidates) -> Tensor:
        """[N, K]. The likeliest class gets -inf, which spends less coverage than filling empty sets later."""
        own = scores = self._own_scores(candidates)
        if self._neighbours:
            around = neighbour_mean(_graph(candidates, "a score that reads neighbours"), own)
            scores = own.lerp(around, self._neighbours)
        if self.score == "snaps":
            graph = _graph(candidates, "score=snaps")
            if graph.features is None:
                raise InputError("score=snaps needs the nodes' features. Pass them, or use score=daps.")
            scores = scores + self.similar * (graph.cached(similar_nodes) @ own.float() - own)
        if self.allow_empty or candidates.multilabel:
            return scores
        return scores.scatter_(1, candidates.answers[:, None], -math.inf)

    def _own_scores(self, candidates: Candidates) -> Tensor:
        if self.score == "lac":
            return lac(candidates.probs)
        if candidates.multilabel:
            raise InputError(f"score={self.score} is for one class per node. Several labels take score=lac.")
        penalty = self.penalty if self.score == "raps" else 0
        return aps(candidates.probs, candidates.draws if self.randomised else None, penalty, self.free_ranks)

    def certify(self, candidates: Candidates, sample: Sample) -> Certificate:
        cuts = {}
        if self.by == "degree":
            cuts["degrees"] = _band_ends(_graph(candidates, "by=degree"), self.bands)
        parts, count = self._parts(candidates, cuts)
        if candidates.multilabel:
            items, classes = (sample.labels == 1).nonzero().T
        else:
            items, classes = torch.arange(len(sample)).to(sample.rows), sample.labels
        shares = 1 / (torch.ones_like(items) if self.per_class else items.bincount()[items]).double()
        scores = candidates.cached(self.scores)[sample.rows[items], classes]
        parts = parts.expand(candidates.probs.shape)[sample.rows[items], classes]
        limits, sizes = _limits(scores, shares, parts, count, self.coverage)
        return self._certificate({"score": torch.from_numpy(limits).to(scores)} | cuts, sizes, len(sample))

    def _certificate(self, thresholds: dict[str, Tensor], sizes: np.ndarray, held: int) -> Certificate:
        where = f" for each of the {_PARTS[self.by]}" if self.by else ""
        promise = f"{percent(self.coverage)} coverage{where}"
        if not (short := int(thresholds["score"].isposinf().sum())):
            return Certificate(thresholds, f"The sets have {promise}.")
        fewest = math.ceil(1 / (1 - self.coverage) - 1 - _ROUNDING)
        needed = math.ceil(fewest * max(held, 1) / max(sizes.min(), 1))
        result = "every set holds every class"
        if self.by:
            result = f"{short} of {len(sizes)}, with fewer than {fewest} held-out nodes each, "
            result += "are in every set" if self.per_class else "get sets with every class"
        summary = f"These labels cannot certify {promise}, so {result}. {shortfall(held, needed)}"
        return Certificate(thresholds, summary, False, needed)

    def _parts(self, candidates: Candidates, cuts: dict[str, Tensor]) -> tuple[Tensor, int]:
        """Which threshold each score is held to, in a shape that broadcasts to [N, K]; and their number."""
        device, classes = candidates.probs.device, candidates.probs.shape[1]
        if self.by == "class":
            return torch.arange(classes, device=device), classes
        if self.by == "degree":
            degree = _graph(candidates, "by=degree").connections
            return torch.bucketize(degree, cuts["degrees"])[:, None], len(cuts["degrees"]) + 1
        if candidates.groups is not None:
            return candidates.groups[:, None], len(candidates.group_names)
        return torch.zeros(1, dtype=torch.int64, device=device), 1

    def choose(self, candidates: Candidates, thresholds: dict[str, Tensor]) -> Tensor:
        parts, count = self._parts(candidates, thresholds)
        limits = thresholds["score"]
        # Nothing is known of a group that is new since the fit.
        limits = torch.cat([limits, limits.new_full((count - len(limits),), math.inf)])
        return candidates.cached(self.scores) <= limits[parts]


def _graph(candidates: Candidates, option: str) -> Graph:
    if candidates.graph is None:
        raise InputError(f"Sets with {option} need a graph (--edges).")
    return candidates.graph


def _band_ends(graph: Graph, bands: int) -> Tensor:
    """The largest degree in each band but the last. Bands hold about equally many nodes."""
    degrees = graph.connections.sort().values
    bands = min(bands, len(degrees))
    ends = degrees[torch.arange(1, bands) * len(degrees) // bands - 1].unique()
    return ends[ends < degrees[-1]]


def _limits(
    true_scores: Tensor, node_shares: Tensor, true_parts: Tensor, count: int, coverage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each part's q, and its number of nodes. The arrays have an entry for each true label."""
    scores, shares, parts = (each.cpu().numpy() for each in (true_scores, node_shares, true_parts))
    order = np.lexsort((scores, parts))
    ends = np.bincount(parts, minlength=count).cumsum()[:-1]
    sizes, limits = np.bincount(parts, shares, count).round(), np.full(count, np.inf)
    for part, items in enumerate(np.split(order, ends)):
        rank = shares[items].cumsum().searchsorted((sizes[part] + 1) * coverage - _ROUNDING)
        if rank < len(items):
            limits[part] = scores[items[rank]]
    return limits, sizes


@calkit.hookimpl
def calkit_rules() -> dict[str, Any]:
    return {"sets": Sets}
