"""The networks against PyG's layers with the same weights."""

import pytest
import torch
from torch.func import functional_call
from torch.nn.functional import layer_norm
from twins import assert_alike

import calkit
from calkit.classifiers import fit_classifier

pytestmark = pytest.mark.pyg
N = 60


def first_layer(layer):
    """The affine map that a `FirstLayer` applies to raw features."""
    state = {name.rpartition(".")[2]: value for name, value in layer.state_dict(keep_vars=True).items()}
    return lambda x: (x - state["mean"]) * state["scale"].T @ state["weight"]


def sage(model, x, edges):
    from torch_geometric.nn import SAGEConv

    def layer(states, neighbours, own, bias):
        weights = {"lin_l.weight": neighbours.T, "lin_l.bias": bias, "lin_r.weight": own.T}
        return functional_call(SAGEConv(*own.shape), weights, (states, edges))

    projected, same = (first_layer(model.first)(x), first_layer(model.first_own)(x)), torch.eye(64)
    hidden = layer(projected, same, same, model.biases[0]).relu()
    return layer(hidden, model.weights[0], model.last_own, model.biases[1])


def appnp(model, x, edges):
    from torch_geometric.nn import APPNP

    hidden = (first_layer(model.first)(x) + model.biases[0]).relu()
    return APPNP(K=10, alpha=0.1)(hidden @ model.weights[0] + model.biases[1], edges)


def resgcn(model, x, edges):
    from torch_geometric.nn import GCNConv

    def layer(index, states, weight, skip):
        weights, norm = {"lin.weight": weight.T, "bias": model.biases[index]}, model.norms[index]
        sums = functional_call(GCNConv(64, 64), weights, (states, edges)) + skip
        return layer_norm(sums, [64], norm.weight, norm.bias).relu()

    hidden = layer(0, first_layer(model.first)(x), torch.eye(64), first_layer(model.first_skip)(x))
    hidden = layer(1, hidden, model.weights[0], hidden @ model.last_skip)
    return hidden @ model.weights[1] + model.biases[2]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("oracle", [sage, appnp, resgcn])
def test_logits_and_gradients_equal_pygs(oracle, sparse, backend):
    torch.manual_seed(0)
    x = torch.randn(N, 90) * (torch.rand(N, 90) < 0.05) if sparse else torch.randn(N, 9)
    graph = calkit.Graph(torch.randint(N, (2, 90)), N, x, undirected=True)
    assert isinstance(graph.features, calkit.Csr) == sparse
    sets = {"train": range(30), "validation": range(30, N)}
    model = fit_classifier(oracle.__name__, graph, torch.arange(N) % 3, 3, **sets, epochs=3).requires_grad_()
    rows = torch.arange(3, N, 4)
    expected = oracle(model, x, graph.edge_index)
    with calkit.use_backend(backend):
        at_rows = model.logits(calkit.Batch(calkit.Context(graph, torch.empty(N, 0)), rows))
        grads = [torch.autograd.grad(z.sin().sum(), [*model.parameters()]) for z in (at_rows, expected[rows])]
        assert_alike([model(graph), at_rows, *grads[0]], [expected, expected[rows], *grads[1]])
