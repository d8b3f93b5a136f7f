"""The weights that meet the features. Sparse features stay sparse, and none are copied to be rescaled."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from calkit.convolution import convolve
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.ops import Term, activate, linear, propagate
from calkit.sparse import Csr


def glorot(rows: int, columns: int) -> Parameter:
    return Parameter(torch.nn.init.xavier_uniform_(torch.empty(rows, columns)))


class FirstLayer(Module):
    """(x - centre) / spread @ weight. On a graph without features, the weight is an embedding per node."""

    centre: Tensor | None
    spread: Tensor | None

    def __init__(self, graph: Graph, width: int, standardise: bool) -> None:
        super().__init__()
        self.features = graph.num_features
        self.weight = glorot(self.features or graph.num_nodes, width)
        centre, spread = graph.cached(_statistics) if standardise and self.features else (None, None)
        self.register_buffer("centre", None if centre is None else centre.clone())
        self.register_buffer("spread", None if spread is None else spread.clone())

    def forward(self, graph: Graph, dropout: float = 0.0) -> Tensor:
        """`dropout` acts on the features."""
        (x, weight, _), *shift = self._terms(graph)
        if dropout and isinstance(x, Csr):
            return _DroppedProduct.apply(x, weight, dropout)
        x = activate(x, relu=False, dropout=dropout) if dropout and isinstance(x, Tensor) else x
        return linear(x, weight, shift[0].right[0] if shift else None)

    def convolved(self, graph: Graph, matrix: Csr, bias: Tensor, once: bool) -> Tensor:
        """matrix @ self(graph) + bias."""
        return convolve(matrix, self._terms(graph), bias, once=once)

    def _terms(self, graph: Graph) -> list[Term]:
        if graph.num_features != self.features:
            raise InputError(
                f"The graph has {graph.num_features} features, but the classifier {self.features}."
            )
        if not self.features and graph.num_nodes != len(self.weight):
            raise InputError(
                f"The graph has {graph.num_nodes} nodes, but the classifier embeds {len(self.weight)}."
            )
        weight = self.weight if self.spread is None else self.weight / self.spread[:, None]
        term = Term(graph.cached(_one_hot) if graph.features is None else graph.features, weight)
        return (
            [term] if self.centre is None else [term, Term(graph.cached(_ones), -self.centre[None] @ weight)]
        )


def _statistics(graph: Graph) -> tuple[Tensor | None, Tensor]:
    """Dense columns get mean 0 and variance 1; sparse ones keep their zeros, and get a largest size of 1."""
    x = graph.features
    if isinstance(x, Csr):
        centre, spread = None, torch.zeros(x.shape[1], device=x.device)
        spread.scatter_reduce_(0, x.indices.long(), x.entry_values().abs(), "amax")
    else:
        assert x is not None
        spread, centre = torch.std_mean(x, dim=0, correction=0)
    return centre, spread.where(spread > 0, 1)


def _one_hot(graph: Graph) -> Csr:
    nodes = torch.arange(graph.num_nodes + 1, device=graph.device)
    return Csr(nodes, nodes[:-1], graph.num_nodes)


def _ones(graph: Graph) -> Tensor:
    return torch.ones(graph.num_nodes, 1, device=graph.device)


class _DroppedProduct(torch.autograd.Function):
    """dropout(x) @ weight for a sparse x, without transposing x again for each new mask."""

    @staticmethod
    def forward(ctx: Any, x: Csr, weight: Tensor, dropout: float) -> Tensor:
        ctx.x, ctx.values = x, activate(x.cached(Csr.entry_values)[None], relu=False, dropout=dropout)[0]
        return propagate(Csr(x.offsets, x.indices, x.shape[1], ctx.values), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        transposed, values = ctx.x.T, ctx.values.index_select(0, ctx.x.cached(_by_column))
        return None, propagate(Csr(transposed.offsets, transposed.indices, len(grad), values), grad), None


def _by_column(x: Csr) -> Tensor:
    return x.indices.argsort(stable=True)
