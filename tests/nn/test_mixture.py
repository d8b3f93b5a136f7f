"""Plain and fused experts, in any order under one gate, against the dense formula."""

import itertools

import networkx
import pytest
import torch
from example_plugins import EXAMPLES
from registered import clean_process  # noqa: F401

import calkit
from calkit import Batch, Context, Shapes, nn

NODES, CLASSES = 90, 3


class Fused(torch.nn.Module):
    def __init__(self, shapes, averaging=False):
        super().__init__()
        inputs = [nn.Input(nn.centred_logits, CLASSES), nn.Input(nn.node_features, shapes.features)]
        self.first, self.last = nn.FirstHop(inputs, 5), torch.nn.Linear(5, shapes.outputs)
        self.averaging = averaging

    def forward(self, batch):
        matrix = batch.graph.averaging if self.averaging else None
        hidden = self.first(batch, matrix)
        return calkit.LastHop(hidden, self.last.weight.T, self.last.bias, relu=True, matrix=matrix)

    def dense(self, adjacency, logits, features):
        matrix = adjacency / adjacency.sum(1, keepdim=True) if self.averaging else normalized(adjacency)
        weight = torch.cat([reader.weight for reader in self.first.layer.readers])
        hidden = matrix @ torch.cat([centred(logits), features], dim=1) @ weight + self.first.bias
        return self.last(matrix @ hidden.relu())


class Plain(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch.logits)

    def dense(self, adjacency, logits, features):
        return super().forward(logits)


class Wrapped(nn.PyGExpert):
    def __init__(self, shapes):
        from torch_geometric.nn import GCNConv

        super().__init__(GCNConv(shapes.features, shapes.outputs, normalize=False), nn.node_features)

    def dense(self, adjacency, logits, features):
        return adjacency @ self.layers.lin(features) + self.layers.bias


class TopTwo(torch.nn.Linear):
    def forward(self, batch):
        weights, indices = super().forward(batch.logits).softmax(1).topk(2)
        return indices, weights, weights.new_zeros(())

    def dense(self, logits):
        shares = super().forward(logits).softmax(1)
        return shares * (shares >= shares.topk(2).values[:, 1:])


def centred(logits):
    return logits - logits.mean(1, keepdim=True)


def normalized(adjacency):
    return adjacency / (adjacency.sum(1, keepdim=True) * adjacency.sum(0)).sqrt()


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(("outputs", "sparse"), [(1, False), (CLASSES, True)])
@pytest.mark.pyg
def test_experts_mix_in_any_order_as_the_dense_formula_says(backend, outputs, sparse):
    torch.manual_seed(0)
    edges, logits, features = (
        torch.randint(NODES, (2, 200)),
        torch.randn(NODES, CLASSES),
        torch.randn(NODES, 6),
    )
    features = features * (features > 0.8) if sparse else features
    adjacency = torch.eye(NODES).index_put((edges[1], edges[0]), torch.ones(()))
    context = Context(calkit.Graph(edges, NODES, features), logits)
    shapes = Shapes(CLASSES, 6, outputs)
    pool = [Fused(shapes), Fused(shapes, averaging=True), Plain(CLASSES, outputs), Wrapped(shapes)]
    gate, probe = TopTwo(CLASSES, len(pool)), torch.randn(NODES, outputs)
    for experts in itertools.permutations(pool):
        mixture = calkit.Mixture([("expert", expert) for expert in experts], gate, outputs)
        training, stopping = Batch.pair(context, torch.arange(0, NODES, 9), torch.arange(1, NODES, 20))
        assert len(training.sources) < NODES
        # The stopping pass hands its first layers on to the training pass.
        for batch in stopping, training, Batch(context, once=True):
            each = torch.stack([expert.dense(adjacency, logits, features) for expert in experts], dim=1)
            expected = batch.take((gate.dense(logits)[:, :, None] * each).sum(1))
            with calkit.use_backend(backend):
                actual = mixture(batch)
                torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
                if batch is not stopping:
                    ours, theirs = (
                        torch.autograd.grad((out * batch.take(probe)).sum(), list(mixture.parameters()))
                        for out in (actual, expected)
                    )
                    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def fit(toy, graph=None, **options):
    model = calkit.calibrator("gets", max_epochs=3, **options)
    return model.fit(graph or toy.graph, toy.logits, toy.labels, calibration=toy.calibration)


def test_an_outside_expert_goes_through_the_fused_kernel(toy, monkeypatch):
    widths, kernel = [], calkit.ops.gated_aggregate

    def spy(matrix, hidden, *arguments, **options):
        widths.append(hidden.shape[1])
        return kernel(matrix, hidden, *arguments, **options)

    monkeypatch.setattr("calkit.nn.mixture.gated_aggregate", spy)
    fit(toy, experts=["pagerank_gcn:hidden=11"], plugins=EXAMPLES)
    assert set(widths) == {3 * 16, 11}


def test_an_own_input_is_computed_once_per_graph(toy):
    graphs = []

    def degree(graph):
        graphs.append(graph)
        return graph.in_degree.numpy()

    class Own(Fused):
        def __init__(self, shapes):
            super().__init__(shapes)
            self.first = nn.FirstHop([nn.graph_input(degree), nn.features_input(shapes)], 5)

    calkit.register(experts={"own": Own})
    other = calkit.Graph(toy.edge_index[:, ::2], len(toy.logits), toy.features)
    for model in fit(toy, experts=["own", "own"]), fit(toy, experts=["own"], seed=1):
        for graph in toy.graph, other:
            model.predict_proba(graph, toy.logits)
    assert graphs == [toy.graph, other]
    with pytest.raises(calkit.InputError, match="the graph has none"):
        fit(toy, toy.graph.with_features(None), experts=["own"])


def test_the_example_computes_pagerank(toy):
    factory = calkit.Registry(EXAMPLES).entry("expert", "pagerank_gcn").factory
    ranks = factory.__globals__["log_pagerank"](toy.graph)[:, 0].exp() / toy.graph.num_nodes
    expected = networkx.pagerank(networkx.DiGraph(toy.graph.edge_index.T.tolist()), tol=1e-9, max_iter=500)
    torch.testing.assert_close(
        ranks, torch.tensor([expected[n] for n in range(len(ranks))]), rtol=1e-2, atol=0
    )


def lazy_stack(shapes):
    from torch_geometric.nn import SAGEConv, Sequential

    layers = [(SAGEConv(-1, 8), "x, edge_index -> x"), torch.nn.ReLU(), torch.nn.LazyLinear(shapes.outputs)]
    return nn.PyGExpert(Sequential("x, edge_index", layers), nn.node_features)


def ready_made(shapes):
    from torch_geometric.nn import GCN

    return nn.PyGExpert(GCN(shapes.classes, 8, 2, shapes.outputs, dropout=0.5))


@pytest.mark.parametrize("factory", [lazy_stack, ready_made])
@pytest.mark.pyg
def test_a_pyg_stack_is_an_expert_in_one_line(toy, factory):
    calkit.testing.check_expert(factory)
    calkit.register(experts={"stack": factory})
    model = fit(toy, experts=["stack"], preset="paper/cora")
    model.save("model.safetensors")
    expected = model.predict_proba(toy.graph, toy.logits)
    assert torch.equal(calkit.load("model.safetensors").predict_proba(toy.graph, toy.logits), expected)
