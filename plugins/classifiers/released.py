"""What the released GETS code calls a GAT and a GIN."""

import torch
from torch import Tensor
from torch.nn import Parameter

from calkit import Batch, Csr, Graph
from calkit.nn import GraphAttention
from calkit.ops import linear
from calkit_plugins.classifiers.catalog import NodeClassifier
from calkit_plugins.classifiers.networks import GCN, Layers


class GAT(Layers):
    """Dropout on the features, one layer of two heads, no activation, and a linear map."""

    def __init__(self, graph: Graph, classes: int, settings: NodeClassifier) -> None:
        super().__init__(graph, [2 * settings.hidden, classes], settings)
        self.attention = GraphAttention(2, settings.hidden, settings.dropout)
        self.bias = Parameter(torch.zeros(classes))

    def logits(self, batch: Batch) -> Tensor:
        states = self.attention(batch.select(batch.graph.adjacency), self.first(batch, self.rate), batch.rows)
        return linear(states, self.weights[0], self.bias)


class GIN(GCN):
    """A layer is one linear map of a node's state plus its neighbours' mean."""

    def __init__(
        self, graph: Graph, classes: int, settings: NodeClassifier, layers: int, batch_norm: bool
    ) -> None:
        super().__init__(graph, classes, settings, layers, batch_norm)
        # torch's Linear starts smaller than Glorot, with which this network mostly stalls on Computers.
        for weight in (*self.first.parameters(), *self.weights):
            torch.nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)

    def matrix(self, graph: Graph) -> Csr:
        return graph.cached(_self_plus_mean)


def _self_plus_mean(graph: Graph) -> Csr:
    import scipy.sparse

    identity = scipy.sparse.eye_array(graph.num_nodes, dtype="float32", format="csr")
    return Csr.from_scipy(identity + graph.averaging.to_scipy()).to(graph.device)
