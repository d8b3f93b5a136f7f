"""WATS (arXiv 2506.23782): z' = z / softplus(MLP(H)), where H is a graph wavelet of the log degree."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

import calkit
from calkit import Batch, Depth, Graph, NonNegative, Rate, Shapes, Width, ops
from calkit.nn import NodeScale


def wavelets(graph: Graph, order: int, decay: float) -> Tensor:
    """H: the Chebyshev terms t_k of L = L_sym - I, times exp(-decay k), with an L1 norm of 1 per node."""
    terms = [graph.degree.log1p()[:, None]]
    terms.append(-(graph.normalized @ terms[0]))
    for _ in range(order - 1):
        terms.append(-2 * (graph.normalized @ terms[-1]) - terms[-2])
    return normalize(torch.cat(terms, 1) * (-decay * torch.arange(order + 1, device=graph.device)).exp(), p=1)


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
        t = self.last(ops.activate(self.first(batch.select(inputs)), dropout=self.dropout * self.training))
        return self.scale(batch.logits, -t)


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
