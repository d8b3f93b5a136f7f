"""The networks. Each computes its last layer at a batch's rows alone, and shares what precedes dropout."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Identity, LayerNorm, ModuleList, ParameterList
from torch.nn.functional import elu

from calkit import Batch, Csr, Graph
from calkit.classifiers import FirstLayer, Network
from calkit.nn import GraphAttention, glorot, looped_adjacency
from calkit.ops import Term, activate, linear, product_sum
from calkit_plugins.classifiers.catalog import NodeClassifier


class Layers(Network):
    """`widths` are those of the layers' outputs."""

    replayable = True

    def __init__(self, graph: Graph, widths: list[int], settings: NodeClassifier) -> None:
        super().__init__()
        self.first = FirstLayer(graph, widths[0], settings.standardize)
        self.weights = ParameterList(glorot(m, n, fan_in=m, fan_out=n) for m, n in pairwise(widths))
        self.dropout = settings.dropout

    @property
    def rate(self) -> float:
        return self.dropout * self.training


class GCN(Layers):
    """Graph convolutions with [batch norm], ReLU and dropout between them (Kipf and Welling 2017)."""

    def __init__(
        self, graph: Graph, classes: int, settings: NodeClassifier, layers: int, batch_norm: bool
    ) -> None:
        widths = [settings.hidden] * (layers - 1) + [classes]
        super().__init__(graph, widths, settings)
        self.biases = ParameterList(map(torch.zeros, widths))
        self.norms = ModuleList(BatchNorm1d(n) if batch_norm else Identity() for n in widths[:-1])

    def matrix(self, graph: Graph) -> Csr:
        return graph.normalized

    def logits(self, batch: Batch) -> Tensor:
        matrix, (first_bias, *biases) = self.matrix(batch.graph), self.biases
        states = batch.shared(self, lambda: self.first.convolved(batch, matrix, first_bias))
        hops = [matrix] * (len(biases) - 1) + [batch.select(matrix)]
        for norm, hop, weight, bias in zip(self.norms, hops, self.weights, biases, strict=True):
            states = linear(hop @ activate(norm(states), dropout=self.rate), weight, bias)
        return states


class GAT(Layers):
    """Attention heads, ELU and dropout, then one head for the logits (Velickovic et al. 2018)."""

    def __init__(self, graph: Graph, classes: int, settings: NodeClassifier, heads: int) -> None:
        super().__init__(graph, [settings.hidden, classes], settings)
        self.hidden = GraphAttention(heads, settings.hidden // heads, settings.dropout)
        self.last = GraphAttention(1, classes, settings.dropout)

    def logits(self, batch: Batch) -> Tensor:
        matrix = looped_adjacency(batch.graph)
        states = elu(self.hidden(matrix, batch.shared(self, lambda: self.first(batch))))
        states = linear(activate(states, relu=False, dropout=self.rate), self.weights[0])
        return self.last(batch.select(matrix), states, batch.rows)


class GIN(Layers):
    """Twice a sum over a node and its neighbours, then a two-layer perceptron (Xu et al. 2019, GIN-0).

    The perceptrons normalise each node's state, since a hub's sum is far larger than a leaf's.
    """

    def __init__(self, graph: Graph, classes: int, settings: NodeClassifier) -> None:
        widths = [settings.hidden] * 3 + [classes]
        super().__init__(graph, widths, settings)
        self.biases = ParameterList(map(torch.zeros, widths))
        self.norms = ModuleList(LayerNorm(settings.hidden) for _ in range(2))

    def logits(self, batch: Batch) -> Tensor:
        matrix, weights, biases = batch.graph.cached(_self_and_neighbours), self.weights, self.biases

        def first_layer() -> Tensor:
            sums = self.first.convolved(batch, matrix, biases[0])
            return linear(activate(self.norms[0](sums)), weights[0], biases[1])

        states = activate(batch.shared(self, first_layer), dropout=self.rate)
        sums = linear(batch.select(matrix) @ states, weights[1], biases[2])
        return linear(activate(self.norms[1](sums)), weights[2], biases[3])


def _self_and_neighbours(graph: Graph) -> Csr:
    if graph.weights is None:
        return looped_adjacency(graph)
    return Graph(graph.edge_index, graph.num_nodes, weights=graph.weights).adjacency


class SAGE(Layers):
    """Twice a linear map of a node's state plus one of its neighbours' mean (Hamilton et al. 2017)."""

    def __init__(self, graph: Graph, classes: int, settings: NodeClassifier) -> None:
        hidden = settings.hidden
        super().__init__(graph, [hidden, classes], settings)
        self.first_own = FirstLayer(graph, hidden, settings.standardize)
        self.last_own = glorot(hidden, classes, fan_in=hidden, fan_out=classes)
        self.biases = ParameterList(map(torch.zeros, [hidden, classes]))

    def logits(self, batch: Batch) -> Tensor:
        matrix, (first_bias, last_bias) = batch.graph.averaging, self.biases
        states = batch.shared(
            self, lambda: self.first.convolved(batch, matrix, first_bias) + self.first_own(batch)
        )
        states = activate(states, dropout=self.rate)
        terms = [
            Term(batch.select(matrix) @ states, self.weights[0]),
            Term(batch.take(states), self.last_own),
        ]
        return product_sum(terms, last_bias)


class APPNP(Layers):
    """A two-layer perceptron, whose logits spread by personalised PageRank (Gasteiger et al. 2019)."""

    def __init__(
        self, graph: Graph, classes: int, settings: NodeClassifier, hops: int, teleport: float
    ) -> None:
        super().__init__(graph, [settings.hidden, classes], settings)
        self.biases = ParameterList(map(torch.zeros, [settings.hidden, classes]))
        self.hops, self.teleport = hops, teleport

    def logits(self, batch: Batch) -> Tensor:
        states = activate(batch.shared(self, lambda: self.first(batch)), self.biases[0], dropout=self.rate)
        logits = linear(states, self.weights[0], self.biases[1])
        matrix, restart = batch.graph.cached(self._damped, key=(APPNP, self.teleport)), self.teleport * logits
        for _ in range(self.hops - 1):
            logits = (matrix @ logits).add_(restart)
        return batch.select(matrix) @ logits + batch.take(restart)

    def _damped(self, graph: Graph) -> Csr:
        return graph.normalized.scaled(torch.full((graph.num_nodes,), 1 - self.teleport))


class ResGCN(Layers):
    """Two graph convolutions with learned skips and layer norm, then a linear map (Luo et al. 2024)."""

    def __init__(self, graph: Graph, classes: int, settings: NodeClassifier) -> None:
        hidden = settings.hidden
        super().__init__(graph, [hidden, hidden, classes], settings)
        self.first_skip = FirstLayer(graph, hidden, settings.standardize)
        self.last_skip = glorot(hidden, hidden, fan_in=hidden, fan_out=hidden)
        self.biases = ParameterList(map(torch.zeros, [hidden, hidden, classes]))
        self.norms = ModuleList(LayerNorm(hidden) for _ in range(2))

    def logits(self, batch: Batch) -> Tensor:
        matrix, weights, biases = batch.graph.normalized, self.weights, self.biases

        def first_layer() -> Tensor:
            return self.norms[0](self.first.convolved(batch, matrix, biases[0]) + self.first_skip(batch))

        states = activate(batch.shared(self, first_layer), dropout=self.rate)
        terms = [Term(batch.select(matrix) @ states, weights[0]), Term(batch.take(states), self.last_skip)]
        states = activate(self.norms[1](product_sum(terms, biases[1])), dropout=self.rate)
        return linear(states, weights[1], biases[2])
