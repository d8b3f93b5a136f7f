"""Numbers that say how far to trust the classifier's answer at a node. None of them reads a label."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import normalize

from calkit import Context, Csr, Graph, Shapes, ops
from calkit.nn import node_features

_MOST_CLASSES = 256  # the fit is cubic in the number of columns
_MOST_DEVIATIONS = 4.0  # a node beyond them is treated as if it were there
_LEAST_LINK = 0.02  # a weaker one cannot be told from none
_DOUBTED, _TRUSTED = 0.2, 0.5  # a graph's link, as a share of the fitted graph's


@dataclass
class Answers:
    """The classifier's answers at all nodes, after temperature scaling."""

    context: Context
    temperature: Tensor

    def __post_init__(self) -> None:
        self.logits = self.context.logits / self.temperature
        self.top, self.classes = self.logits.max(1, keepdim=True)
        # For a signal that has been computed: how far beyond chance the edges or features back the answers.
        self.links: dict[Module, Tensor] = {}

    @cached_property
    def probs(self) -> Tensor:
        return _softmax(self.logits)

    @cached_property
    def others(self) -> Tensor:
        """The logits without the answer's."""
        return self.logits.scatter(1, self.classes, -torch.inf)

    def of_answer(self, scores: Tensor) -> Tensor:
        return scores.gather(1, self.classes)


def _softmax(logits: Tensor) -> Tensor:
    """torch's own is slow along a short last axis."""
    odds = (logits - logits.amax(1, keepdim=True)).exp_()
    return odds.div_(odds.sum(1, keepdim=True))


def _mean_and_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """For standard scores of the columns. One that varies by no more than its own rounding is constant."""
    spread, mean = torch.std_mean(values, 0, correction=0)
    return mean, torch.where(spread > 1e-5 * mean.abs() + 1e-30, 1 / spread, 0)


class Signal(Module):
    """`width` numbers for each node, in standard scores of the fitted graph."""

    width = 2
    mean: Tensor
    scale: Tensor
    link: Tensor

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.zeros(self.width))
        self.register_buffer("link", torch.zeros(()))

    def columns(self, answers: Answers) -> list[Tensor]:
        raise NotImplementedError

    def measure(self, answers: Answers) -> Tensor:
        """Takes its statistics from this graph, and returns its values there."""
        values = torch.cat(self.columns(answers), dim=1)
        self.mean[:], self.scale[:] = _mean_and_scale(values)
        self.link.copy_(answers.links.get(self, self.link))
        return self._standardised(values.T).T

    def times(self, answers: Answers, weight: Tensor) -> Tensor:
        """[N]: its values, times `weight`."""
        return weight @ self._standardised(torch.stack([column[:, 0] for column in self.columns(answers)]))

    def _standardised(self, values: Tensor) -> Tensor:
        values = values.sub_(self.mean[:, None]).mul_(self.scale[:, None])
        return values.clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def trust(self, answers: Answers) -> Tensor:
        """1, or down to 0 if the link has gone, as when rows are in another order than the logits'."""
        share = answers.links.get(self, self.link) / self.link
        trust = ((share - _DOUBTED) / (_TRUSTED - _DOUBTED)).clamp(0, 1)
        return torch.where(self.link > _LEAST_LINK, trust, 1.0)


class Confidence(Signal):
    """The answer's probability, and its lead over the second logit and over the mean one."""

    width = 3

    def columns(self, answers: Answers) -> list[Tensor]:
        rivals = answers.others.amax(1, keepdim=True), answers.logits.mean(1, keepdim=True)
        return [answers.of_answer(answers.probs), *((answers.top - each).abs().log1p() for each in rivals)]


class Agreement(Signal):
    """The mean probability that the nodes within one step, and within two, give to the node's answer."""

    def columns(self, answers: Answers) -> list[Tensor]:
        graph, probs = answers.context.graph, answers.probs
        near = graph.averaging @ probs
        one_step, own_part = answers.of_answer(near), graph.cached(_own_parts)
        by_chance = probs.mean(0)[answers.classes].lerp(answers.of_answer(probs), own_part)
        answers.links[self] = (one_step - by_chance).sum() / (1 - own_part).sum().clamp(min=1)
        return [one_step, answers.of_answer(graph.averaging @ near)]


def _own_parts(graph: Graph) -> Tensor:
    """[N, 1]: the share of a node's self loop among the edges into it."""
    if graph.weights is None:
        return 1 / graph.in_degree[:, None].clamp(min=1)
    source, target = graph.edge_index
    loops = graph.averaging.entry_values()[source == target]
    return loops.new_zeros(graph.num_nodes).index_copy_(0, source[source == target], loops)[:, None]


class Connections(Signal):
    """The log degree of the node, and the mean of that among its neighbours."""

    def columns(self, answers: Answers) -> list[Tensor]:
        graph = answers.context.graph
        log_degree = graph.degree[:, None].log1p()
        return [log_degree, graph.averaging @ log_degree]


class Resemblance(Signal):
    """How much nearer the node's features are to the centre of the nodes with the same answer than to that
    of another class: the nearest one, and those that the classifier takes next, by their probabilities."""

    centres: Tensor
    offsets: Tensor
    by_length: Tensor  # sparse features are taken as rows of length 1, and dense ones as standard scores

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(shapes)
        self.register_buffer("centres", torch.zeros(shapes.features, shapes.classes))
        self.register_buffer("offsets", torch.zeros(shapes.classes))
        self.register_buffer("by_length", torch.tensor(False))

    def measure(self, answers: Answers) -> Tensor:
        features, shares = node_features(answers.context), answers.probs - answers.probs.mean(0)
        self.by_length.fill_(isinstance(features, Csr))
        if isinstance(features, Csr):
            shares *= answers.context.graph.cached(_inverse_lengths)
            self.centres.copy_(normalize(features.T @ shares, dim=0))
        else:
            mean, scale = (each[:, None] for each in _mean_and_scale(features))
            self.centres.copy_(scale * normalize(scale * ((features.T - mean) @ shares), dim=0))
        self.offsets.copy_(self._products(answers.context).mean(0))
        return super().measure(answers)

    def _products(self, context: Context) -> Tensor:
        products = ops.linear(node_features(context), self.centres)
        return products.mul_(context.graph.cached(_inverse_lengths)) if self.by_length else products

    def columns(self, answers: Answers) -> list[Tensor]:
        nearness = self._products(answers.context).sub_(self.offsets)
        own, likely = answers.of_answer(nearness), (_softmax(answers.others) * nearness).sum(1, keepdim=True)
        answers.links[self] = own.mean() / nearness.square().mean().sqrt().clamp(min=1e-12)
        return [own - nearness.scatter_(1, answers.classes, -torch.inf).amax(1, keepdim=True), own - likely]


def _inverse_lengths(graph: Graph) -> Tensor:
    """[N, 1]; 0 for a node without features."""
    features: Any = graph.features
    if isinstance(features, Csr):
        squares = torch.segment_reduce(features.entry_values().square(), "sum", offsets=features.offsets)
    else:
        squares = torch.linalg.vector_norm(features, dim=1).square()
    return torch.where(squares > 0, squares.rsqrt(), 0)[:, None]


class PredictedClass(Signal):
    """Which class the answer is, as a column of 0 and 1 for each."""

    def __init__(self, shapes: Shapes) -> None:
        self.width = shapes.classes
        super().__init__(shapes)

    def measure(self, answers: Answers) -> Tensor:
        return torch.zeros_like(answers.logits).scatter_(1, answers.classes, 1.0)

    def times(self, answers: Answers, weight: Tensor) -> Tensor:
        return weight[answers.classes[:, 0]]


SIGNALS = {
    "confidence": Confidence,
    "agreement": Agreement,
    "connections": Connections,
    "resemblance": Resemblance,
    "class": PredictedClass,
}


def signals_for(names: list[str], shapes: Shapes) -> dict[str, Signal]:
    """Those that such a graph allows."""
    lacking = {"resemblance": not shapes.features, "class": shapes.classes > _MOST_CLASSES}
    return {name: SIGNALS[name](shapes) for name in names if not lacking.get(name)}
