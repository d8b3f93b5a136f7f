"""The weights that meet the features. Sparse features stay sparse, and none are copied to be rescaled."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn import Input, InputLayer
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.nn.convolution import convolve
from calkit.ops import Term, activate, product_sum, propagate
from calkit.ops.csr import Csr


class FirstLayer(Module):
    """features @ weight. On a graph without features, the weight is an embedding per node."""

    def __init__(self, graph: Graph, width: int, standardize: bool) -> None:
        super().__init__()
        self.features, self.nodes = graph.num_features, graph.num_nodes
        self.layer = InputLayer([[Input(_features, self.features or self.nodes, None, standardize)]], width)

    def forward(self, batch: Batch, dropout: float = 0.0) -> Tensor:
        """At every node. `dropout` acts on the features."""
        (x, weight, _), *centring = self._terms(batch)
        if dropout and isinstance(x, Csr):
            return _DroppedProduct.apply(x, weight, dropout)
        x = activate(x, relu=False, dropout=dropout) if dropout and isinstance(x, Tensor) else x
        return product_sum([Term(x, weight), *centring])

    def convolved(self, batch: Batch, matrix: Csr, bias: Tensor) -> Tensor:
        """matrix @ self(batch) + bias."""
        return convolve(matrix, self._terms(batch), bias, once=batch.once)

    def _terms(self, batch: Batch) -> list[Term]:
        features, nodes = batch.graph.num_features, batch.graph.num_nodes
        if features != self.features:
            raise InputError(f"The graph has {features} features, but the classifier {self.features}.")
        if not features and nodes != self.nodes:
            raise InputError(f"The graph has {nodes} nodes, but the classifier embeds {self.nodes}.")
        return self.layer(batch.context)


def _features(context: Context) -> Tensor | Csr:
    graph = context.graph
    if graph.features is not None:
        return graph.features
    nodes = torch.arange(graph.num_nodes + 1, device=graph.device)
    return Csr(nodes, nodes[:-1], graph.num_nodes)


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
