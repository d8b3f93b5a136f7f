"""The standard GCN, GAT and GIN on PyG's layers, with the weights of a calkit classifier, and their loop."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential
from torch.nn.functional import cross_entropy, dropout, elu
from torch_geometric.nn import GATConv, GCNConv, GINConv

from benchmarks.inputs import Job
from benchmarks.plain.libraries import CsrProduct, torch_csr
from calkit import Csr
from calkit.classifiers.settings import Settings

Product = Callable[[Tensor], Tensor]


def product_with(matrix: Csr) -> Product:
    forward, backward = torch_csr(matrix), torch_csr(matrix.T)
    return lambda x: CsrProduct.apply(forward, backward, x)


def _linear(weight: Tensor, bias: Tensor) -> Linear:
    layer = Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


class Network(Module):
    """`features` multiplies the first weight. That product comes before any sum, which is the cheap order."""

    def __init__(self, job: Job, features: Product, ours: Any) -> None:
        super().__init__()
        self.features, self.rate = features, ours.dropout
        self.weights = torch.nn.ParameterList(w.clone() for w in (*ours.first.parameters(), *ours.weights))
        self.layers = ModuleList(self.build(job, ours))

    def build(self, job: Job, ours: Any) -> list[Module]:
        raise NotImplementedError

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate, self.training)

    def summing(self, layers: list[Any], matrix: Csr) -> list[Module]:
        self.edges, product = torch_csr(matrix), product_with(matrix)
        for layer in layers:
            layer.message_and_aggregate = lambda _, x: product(x[0] if isinstance(x, tuple) else x)
        return layers


class GCN(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        self.norm = copy.deepcopy(ours.norms[0]).requires_grad_()
        layers = [GCNConv(1, len(bias), normalize=False) for bias in ours.biases]
        for layer, bias in zip(layers, ours.biases, strict=True):
            layer.lin, layer.bias.data = torch.nn.Identity(), bias.clone()
        return self.summing(layers, job.graph.normalized)

    def forward(self) -> Tensor:
        hidden = self.norm(self.layers[0](self.features(self.weights[0]), self.edges))
        return self.layers[1](self.drop(hidden.relu()) @ self.weights[1], self.edges)


class GAT(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        self.edges = job.graph.edge_index
        return [self._layer(ours.hidden), self._layer(ours.last)]

    def _layer(self, ours: Any) -> GATConv:
        heads, width, _ = ours.scorer.shape
        layer = GATConv(1, width, heads, dropout=ours.dropout, add_self_loops=False)
        layer.lin, layer.bias.data = torch.nn.Identity(), ours.bias.clone()
        layer.att_dst.data, layer.att_src.data = (each.contiguous() for each in ours.scorer[None].unbind(3))
        return layer

    def forward(self) -> Tensor:
        hidden = elu(self.layers[0](self.features(self.weights[0]), self.edges))
        return self.layers[1](self.drop(hidden) @ self.weights[1], self.edges)


class GIN(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        (first, second), (_, w1, w2, w3) = copy.deepcopy(ours.norms).requires_grad_(), self.weights
        b0, b1, b2, b3 = ours.biases
        self.weights, self.bias = self.weights[:1], torch.nn.Parameter(b0.clone())
        # The matrix has the self loops, so eps = -1 adds no second copy of a node's own state.
        layers = [GINConv(torch.nn.Identity(), eps=-1) for _ in range(2)]
        self.first = Sequential(first, ReLU(), _linear(w1, b1), ReLU())
        self.second = Sequential(_linear(w2, b2), second, ReLU(), _linear(w3, b3))
        return self.summing(layers, job.graph.adjacency)

    def forward(self) -> Tensor:
        hidden = self.first(self.layers[0](self.features(self.weights[0]), self.edges) + self.bias)
        return self.second(self.layers[1](self.drop(hidden), self.edges))


NETWORKS = {"gcn": GCN, "gat": GAT, "gin": GIN}


def train(model: Module, job: Job, settings: Settings, epochs: int) -> None:
    """Ends with the weights of the best validation accuracy."""
    optimiser = torch.optim.Adam(
        model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    train, validation, _ = job.split
    best, kept = 0, model.state_dict()
    for _ in range(epochs):
        optimiser.zero_grad()
        cross_entropy(model.train()()[train], job.labels[train]).backward()
        optimiser.step()
        with torch.no_grad():
            right = int((model.eval()()[validation].argmax(1) == job.labels[validation]).sum())
        if right >= best:
            best, kept = right, copy.deepcopy(model.state_dict())
    model.load_state_dict(kept)
