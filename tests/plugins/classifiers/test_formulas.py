"""Each network against its formula, written with dense matrices."""

import pytest
import torch
from torch.nn.functional import elu, layer_norm, leaky_relu
from twins import DEVICES, assert_alike

import calkit
from calkit.classifiers.first_layer import FirstLayer
from calkit.classifiers.network import context_of
from calkit.nn.batch import Batch
from calkit.registry import default_registry

N = 40


def attention(layer, edges, states):
    states = states.unflatten(1, layer.scorer.shape[:2])
    query, key = torch.einsum("nhw,hws->shn", states, layer.scorer)
    scores = leaky_relu(query[:, :, None] + key[:, None, :], 0.2)
    weights = scores.masked_fill(edges == 0, -1e30).softmax(2) * edges
    return torch.einsum("hij,jhw->ihw", weights, states).flatten(1) + layer.bias


def convolutions(model, matrix, x):
    x = matrix @ x + model.biases[0]
    for norm, weight, bias in zip(model.norms, model.weights, model.biases[1:], strict=True):
        x = matrix @ norm(x).relu() @ weight + bias
    return x


def gcn(model, edges, x):
    degrees = edges.sum(1, keepdim=True).clamp(min=1) * edges.sum(0).clamp(min=1)
    return convolutions(model, edges / degrees.sqrt(), x)


def gat(model, edges, x):
    edges = edges.clone().fill_diagonal_(1)
    return attention(model.last, edges, elu(attention(model.hidden, edges, x)) @ model.weights[0])


def gin(model, edges, x):
    edges, (w1, w2, w3), (b0, b1, b2, b3) = edges.clone().fill_diagonal_(1), model.weights, model.biases
    first, second = (lambda x, n=n: layer_norm(x, [16], n.weight, n.bias).relu() for n in model.norms)
    x = (first(edges @ x + b0) @ w1 + b1).relu()
    return second(edges @ x @ w2 + b2) @ w3 + b3


def released_gat(model, edges, x):
    return attention(model.attention, edges, x) @ model.weights[0] + model.bias


def released_gin(model, edges, x):
    return convolutions(model, torch.eye(N).to(x) + edges / edges.sum(1, keepdim=True).clamp(min=1), x)


FORMULAS = {
    "gcn:layers=3,batch_norm=true,standardize=false": gcn,
    "gat:standardize=false": gat,
    "gin:standardize=false": gin,
    "gat:preset=paper/cora": released_gat,
    "gin:preset=paper/ogbn-arxiv/gets": released_gin,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("features", ["dense", "sparse", "none"])
@pytest.mark.parametrize("spec", FORMULAS)
def test_logits_and_gradients_follow_the_formula(device, spec, features):
    torch.manual_seed(0)
    x = {"dense": torch.randn(N, 9), "sparse": torch.randn(N, 90) * (torch.rand(N, 90) < 0.05), "none": None}[
        features
    ]
    graph = calkit.Graph(torch.randint(N, (2, 90)), N, x, self_loops=False).to(device)
    model = (
        default_registry().create("classifier", spec, given={"hidden": 16}).build(graph, 3).to(device).eval()
    )
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)
    (weight,) = model.first.parameters()
    projected = weight if x is None else x.to(device) @ weight
    expected = FORMULAS[spec](model, graph.adjacency.to_dense(), projected)
    rows = torch.arange(3, N, 4, device=device)
    actual = model.logits(Batch(context_of(graph), rows))
    grads = [torch.autograd.grad(out.sin().sum(), parameters) for out in (actual, expected[rows])]
    assert_alike([model(graph), actual, *grads[0]], [expected, expected[rows], *grads[1]])


def test_dropout_on_sparse_features_has_the_same_mask_in_both_directions():
    torch.manual_seed(0)
    x = torch.rand(N, N) * (torch.rand(N, N) < 0.3)
    graph = calkit.Graph(torch.zeros(2, 0), features=x)
    layer = FirstLayer(graph, N, standardize=False)
    (weight,) = layer.parameters()
    weight.data = torch.eye(N)
    dropped, grad = layer(Batch(context_of(graph)), dropout=0.5), torch.randn(N, N)
    torch.testing.assert_close(dropped, 2 * x * (dropped > 0))
    assert 0.4 < dropped.count_nonzero() / x.count_nonzero() < 0.6
    torch.testing.assert_close(torch.autograd.grad(dropped, weight, grad)[0], dropped.T @ grad)
