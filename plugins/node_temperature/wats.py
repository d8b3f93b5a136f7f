"""WATS (arXiv 2506.23782): z' = z / softplus(MLP(H)), where H is a graph wavelet of the log degree."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

import calkit
from calkit import Batch, Depth, Graph, NewNodes, NonNegative, Rate, Shapes, Width, ops
from calkit.nn import NodeScale
from calkit_plugins.sources.star import Star


def chebyshev(graph: Graph, order: int) -> Tensor:
    """[N, order + 1]: the Chebyshev terms t_k of L = L_sym - I, on the log degree."""
    terms = [graph.degree.log1p()[:, None]]
    while len(terms) <= order:
        terms.append(_next_term(terms, graph.normalized @ terms[-1]))
    return torch.cat(terms, 1)


def _next_term(terms: list[Tensor], spread: Tensor) -> Tensor:
    return -spread if len(terms) == 1 else -2 * spread - terms[-2]


def chebyshev_at_new(new: NewNodes) -> Tensor:
    """The same recursion on each new node and its neighbours."""
    star, before = Star(new), new.at_neighbours("terms")
    spread = torch.cat([-before[:, 1:2], -(before[:, 2:] + before[:, :-2]) / 2], dim=1)
    own, theirs = [(2 * star.degree).log1p()], [star.their_degree.log1p()]
    for from_the_rest in (spread - star.old_loop * before[:, :-1]).split(1, dim=1):
        for terms, reached in zip((own, theirs), star.step(own[-1], theirs[-1], from_the_rest), strict=True):
            terms.append(_next_term(terms, reached))
    return torch.cat(own, 1)


def damped(terms: Tensor, decay: float) -> Tensor:
    """H: the terms times exp(-decay k), with an L1 norm of 1 per node."""
    return normalize(terms * (-decay * torch.arange(terms.shape[1], device=terms.device)).exp(), p=1)


def wavelets(graph: Graph, order: int, decay: float) -> Tensor:
    return damped(chebyshev(graph, order), decay)


class ReleasedDivision(torch.nn.Module):
    """z / softplus(-t): the released network gives a temperature, where `NodeScale` takes a scale."""

    def forward(self, logits: Tensor, t: Tensor) -> Tensor:
        return logits / (softplus(-t) + 1e-6)


class WaveletScaling(torch.nn.Module):
    replayable = True

    def __init__(self, order: int, decay: float, hidden: int, dropout: float, scale: torch.nn.Module) -> None:
        super().__init__()
        self.wavelet, self.dropout = (order, decay), dropout
        self.first, self.last = torch.nn.Linear(order + 1, hidden), torch.nn.Linear(hidden, 1)
        self.scale = scale

    def forward(self, batch: Batch) -> Tensor:
        inputs = batch.graph.cached(
            lambda graph: wavelets(graph, *self.wavelet), key=(wavelets, self.wavelet)
        )
        if batch.kept is not None:
            batch.keep(terms=chebyshev(batch.graph, self.wavelet[0]))
        return self._scaled(batch.logits, batch.select(inputs))

    def at_new_nodes(self, new: NewNodes) -> Tensor:
        return self._scaled(new.logits, damped(chebyshev_at_new(new), self.wavelet[1]))

    def _scaled(self, logits: Tensor, inputs: Tensor) -> Tensor:
        t = self.last(ops.activate(self.first(inputs), dropout=self.dropout * self.training))
        return self.scale(logits, -t)


class WATS(calkit.NodeTemperature):
    """A temperature for each node, from wavelets of the graph's structure alone."""

    order: Depth = 4
    decay: NonNegative = 0.4
    hidden: Width = 32
    dropout: Rate = 0.3
    weight_decay: NonNegative = 0.001

    reads_features: ClassVar[bool] = False
    presets: ClassVar = calkit.paper_presets(weight_decay=0.0)

    def build(self, shapes: Shapes) -> torch.nn.Module:
        scale = ReleasedDivision() if self.released else NodeScale()
        return WaveletScaling(self.order, self.decay, self.hidden, self.dropout, scale)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"wats": WATS}
