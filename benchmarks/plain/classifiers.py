"""The standard classifiers on PyG's layers, with the weights of a calkit classifier, and their loop."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential
from torch.nn.functional import cross_entropy, dropout, elu
from torch_geometric.nn import APPNP as PageRank
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv

from benchmarks.inputs import Job
from benchmarks.plain.libraries import CsrProduct, torch_csr
from calkit import Classifier, Csr

Product = Callable[[Tensor], Tensor]


def product_with(matrix: Csr) -> Product:
    forward, backward = torch_csr(matrix), torch_csr(matrix.T)
    return lambda x: CsrProduct.apply(forward, backward, x)


def _linear(weight: Tensor, bias: Tensor) -> Linear:
    layer = Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


def _trainable(*weights: Tensor) -> torch.nn.ParameterList:
    return torch.nn.ParameterList(weight.clone() for weight in weights)


def _convolution(bias: Tensor) -> GCNConv:
    layer = GCNConv(1, len(bias), normalize=False)
    layer.lin, layer.bias.data = torch.nn.Identity(), bias.clone()
    return layer


class Network(Module):
    """`features` multiplies the first weight. That product comes before any sum, which is the cheap order."""

    def __init__(self, job: Job, features: Product, ours: Any) -> None:
        super().__init__()
        self.features, self.rate = features, ours.dropout
        self.weights = _trainable(*ours.first.parameters(), *ours.weights)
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
        return self.summing([_convolution(bias) for bias in ours.biases], job.graph.normalized)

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


class SAGE(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        self.own = _trainable(*ours.first_own.parameters(), ours.last_own)
        self.biases, layers = _trainable(*ours.biases), [SAGEConv(1, 1) for _ in range(2)]
        for layer in layers:
            layer.lin_l = layer.lin_r = torch.nn.Identity()
        return self.summing(layers, job.graph.averaging)

    def forward(self) -> Tensor:
        projected = self.features(self.weights[0]), self.features(self.own[0])
        hidden = self.drop((self.layers[0](projected, self.edges) + self.biases[0]).relu())
        return self.layers[1]((hidden @ self.weights[1], hidden @ self.own[1]), self.edges) + self.biases[1]


class APPNP(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        self.biases = _trainable(*ours.biases)
        return self.summing([PageRank(ours.hops, ours.teleport, normalize=False)], job.graph.normalized)

    def forward(self) -> Tensor:
        hidden = self.drop((self.features(self.weights[0]) + self.biases[0]).relu())
        return self.layers[0](torch.addmm(self.biases[1], hidden, self.weights[1]), self.edges)


class ResGCN(Network):
    def build(self, job: Job, ours: Any) -> list[Module]:
        self.skips = _trainable(*ours.first_skip.parameters(), ours.last_skip)
        self.norms, (self.bias,) = copy.deepcopy(ours.norms).requires_grad_(), _trainable(ours.biases[2])
        return self.summing([_convolution(bias) for bias in ours.biases[:2]], job.graph.normalized)

    def forward(self) -> Tensor:
        sums = self.layers[0](self.features(self.weights[0]), self.edges) + self.features(self.skips[0])
        hidden = self.drop(self.norms[0](sums).relu())
        sums = torch.addmm(self.layers[1](hidden @ self.weights[1], self.edges), hidden, self.skips[1])
        return torch.addmm(self.bias, self.drop(self.norms[1](sums).relu()), self.weights[2])


NETWORKS = {"gcn": GCN, "gat": GAT, "gin": GIN, "sage": SAGE, "appnp": APPNP, "resgcn": ResGCN}


def train(model: Module, job: Job, settings: Classifier, epochs: int) -> None:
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
