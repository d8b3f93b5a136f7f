"""Evidence where a row is a pair of nodes: its logits z, weighed against what its neighbourhood says.

    p = softmax(z / T + b)
    q = t softmax(ln p + (a + v . h) ln p + W h + c) + (1 - t) p

h are the pair's heuristics (sources/pairs.py), in standard units. They move the odds of each class, and
how far the classifier is believed. The weights and t are fitted as for nodes (stacking.py).
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from calkit import Batch
from calkit_plugins.evidence.keep_predictions import keep_answers
from calkit_plugins.evidence.stacking import Group, Targets, blend, floored, stack
from calkit_plugins.sources.pairs import SIMILARITY, STRUCTURE, similarity, structure

# First guesses at the size of a heuristic's weight, of a and v, and of a class's shift.
_WEIGHT_SIZE, _SCALE_SIZE, _SLOPE_SIZE, _SHIFT_SIZE = 0.5, 0.5, 0.1, 1.0
MOST_CLASSES = 8  # the commonest get weights of their own; more would make Newton's step slow
_MOST_SHIFTS = 1000  # likewise
_FLAT = 1e-5  # the spread of a heuristic that tells no pairs apart
_OTHER_UNITS = 4  # a usual edge that weighs so many times more or less than in the fit is in other units


class PairWeighing(torch.nn.Module):
    """Its state is a few numbers for each heuristic and class. It holds no labels and no edges."""

    temperature: Tensor  # T
    bias: Tensor  # b
    weight: Tensor  # W
    scale: Tensor  # a
    slope: Tensor  # v
    shift: Tensor  # c
    trust: Tensor  # t
    units: Tensor  # each heuristic's least, mean and largest value among the fitted rows, and 1 / its spread
    usual_weight: Tensor  # of an edge in the fit
    tie: Tensor  # see keep_answers
    room: Tensor  # likewise

    def __init__(self, classes: int, has_features: bool, rerank: bool) -> None:
        super().__init__()
        self.has_features, self.rerank = has_features, rerank
        count = STRUCTURE + SIMILARITY * has_features
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("usual_weight", torch.ones((), dtype=torch.float64))
        shapes = {"bias": classes, "shift": classes, "weight": (count, classes), "slope": count}
        for name, shape in (shapes | {"units": (4, count, 1)}).items():
            self.register_buffer(name, torch.zeros(shape))
        for name in ("scale", "trust", "tie", "room"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        answer = batch.logits.argmax(1, keepdim=True)
        posterior = self.posterior(self.log_probs(batch), self.standard(self.heuristics(batch)))
        batch.details["confidence"] = posterior.gather(1, answer)[:, 0].exp()
        return posterior if self.rerank else keep_answers(posterior, answer, self.tie, self.room)

    def log_probs(self, batch: Batch) -> Tensor:
        return (batch.logits / self.temperature + self.bias).log_softmax(1)

    def heuristics(self, batch: Batch) -> Tensor:
        """[heuristics, rows]."""
        pairs, ends = batch.context.pairs, _ends(batch)
        # The unit of weight may move with a pair's own edge, so the fit's is kept if it can be meant.
        here, fitted = pairs.usual_weight, float(self.usual_weight)
        is_meant = pairs.edges.values is not None and 1 / _OTHER_UNITS < here / fitted < _OTHER_UNITS
        found = structure(pairs.edges, ends, pairs.graph.usual_weight / (fitted if is_meant else here))
        return torch.cat([found, similarity(pairs.graph, ends)]) if self.has_features else found

    def standard(self, heuristics: Tensor) -> Tensor:
        """Beyond the values that the fit has seen, no trend is assumed to go on."""
        low, mean, high, scale = self.units
        return heuristics.clamp(low, high).sub_(mean).mul_(scale)

    def posterior(self, log_probs: Tensor, heuristics: Tensor) -> Tensor:
        belief = (self.scale + self.slope @ heuristics)[:, None]
        logits = log_probs + belief * floored(log_probs) + heuristics.T @ self.weight + self.shift
        return blend(logits, log_probs, self.trust)

    def fit(self, batch: Batch, targets: Targets) -> Tensor:
        """Fits all but T and b, and returns ln q."""
        self.usual_weight.fill_(batch.context.pairs.usual_weight)
        log_probs, found = self.log_probs(batch), self.heuristics(batch)
        spread, mean = torch.std_mean(found, 1, correction=0)
        scale = torch.where(spread > _FLAT, 1 / spread, 0)
        self.units[..., 0] = torch.stack([found.amin(1), mean, found.amax(1), scale])
        found, own = self.standard(found), floored(log_probs)
        directions = _directions(targets, len(self.bias))
        targets = Targets(targets.labels, targets.weights / _design_effect(_ends(batch), log_probs, targets))
        groups = [
            Group([h[:, None] * direction for h in found for direction in directions], _WEIGHT_SIZE),
            Group([own], _SCALE_SIZE),
            Group([h[:, None] * own for h in found], _SLOPE_SIZE),
        ]
        shift_size = _SHIFT_SIZE if len(self.bias) <= _MOST_SHIFTS else None
        (weight, scale, self.slope[:], *shift), self.trust[...] = stack(
            log_probs, groups, targets, shift_size
        )
        self.weight[:], self.scale[...] = weight.view(len(found), -1) @ directions, scale[0]
        self.shift[:] = shift[0] if shift else 0
        return self.posterior(log_probs, found)


def _ends(batch: Batch) -> Tensor:
    return batch.take(batch.context.pairs.ends.T).T


def _design_effect(ends: Tensor, log_probs: Tensor, targets: Targets) -> float:
    """How many rows are worth one independent row, given that pairs which share a node err alike.

    It is the variance of the summed residuals with those pairs' covariances, over that without them. A few
    busy nodes would otherwise pass for a law about all nodes of their degree.
    """
    residuals = (one_hot(targets.labels, log_probs.shape[1]) - log_probs.exp()) * targets.weights[:, None]
    nodes, places = ends.unique(return_inverse=True)
    sums = residuals.new_zeros(len(nodes), residuals.shape[1], device="cpu")
    sums.index_add_(0, places.flatten().cpu(), residuals.repeat(2, 1).cpu())
    # Each row's own square is in the sums of both its ends.
    alone = float(residuals.square().sum())
    return max(float(sums.square().sum()) / alone - 1, 1) if alone else 1.0


def _directions(targets: Targets, classes: int) -> Tensor:
    """[directions, K]: the ways in which a heuristic may move the logits. Two classes have only one."""
    counts = torch.bincount(targets.labels, minlength=classes)
    commonest = counts.argsort(descending=True, stable=True)[: 1 if classes == 2 else MOST_CLASSES]
    return one_hot(commonest, classes).float()
