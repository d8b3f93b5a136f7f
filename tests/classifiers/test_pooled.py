from dataclasses import replace

import pytest
import torch

import calkit
from calkit.classifiers.pooled import fit_pooled
from calkit.collections import GraphSet, minibatches
from calkit_plugins.classifiers.pooled import PooledGCN

TRAIN, VALIDATION, TEST = torch.arange(120).split([70, 20, 30])


def fit(graphs, **options):
    return fit_pooled("gcn", graphs, train=TRAIN, validation=VALIDATION, **{"epochs": 3} | options)


@pytest.mark.pyg(layers=False)
def test_batches_equal_those_of_pyg(graphs, pyg_graphs, edge_set):
    from torch_geometric.data import Batch

    items = [0, 3, 4, 17, 60, 61, 119]
    batches = list(minibatches(graphs, items, size=4))
    for batch, chosen in zip(batches, (items[:4], items[4:]), strict=True):
        expected = Batch.from_data_list([pyg_graphs[item] for item in chosen])
        assert isinstance(batch, Batch) and batch.num_graphs == len(chosen)
        assert edge_set(batch) == edge_set(expected)
        assert all(torch.equal(batch[key], expected[key]) for key in ("x", "y", "batch", "ptr"))


@pytest.mark.pyg(layers=False)
def test_a_shuffled_pass_has_each_graph_once(graphs):
    numbered = replace(graphs, labels=torch.arange(120))
    seen = torch.cat([batch.y for batch in minibatches(numbered, TRAIN, size=32, shuffle=True)])
    assert not torch.equal(seen, TRAIN) and torch.equal(seen.sort().values, TRAIN)


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.pyg
def test_logits_and_gradients_equal_pygs_layers(pyg_graphs, backend, undirected):
    from torch_geometric.data import Batch
    from torch_geometric.nn import GCNConv, global_max_pool, global_mean_pool
    from torch_geometric.utils import to_undirected

    if undirected:
        pyg_graphs = [g.clone().update({"edge_index": to_undirected(g.edge_index)}) for g in pyg_graphs]
    graphs = GraphSet.from_pyg(pyg_graphs)
    torch.manual_seed(0)
    model, batch = PooledGCN(3, 3), Batch.from_data_list(pyg_graphs)
    hidden = batch.x
    for weight, bias in zip(model.weights, model.biases, strict=True):
        torch.nn.init.normal_(bias, std=0.1)
        # On a directed graph calkit divides by the source's out-degree, where GCNConv takes its in-degree.
        edges = torch.cat([batch.edge_index, torch.arange(batch.num_nodes).expand(2, -1)], dim=1)
        weights = (edges[0].bincount()[edges[0]] * edges[1].bincount()[edges[1]]).rsqrt()
        layer, state = GCNConv(*weight.shape, normalize=False), {"lin.weight": weight.T, "bias": bias}
        hidden = torch.func.functional_call(layer, state, (hidden, edges, weights)).tanh()
    expected = model.head(
        torch.cat([pool(hidden, batch.batch) for pool in (global_max_pool, global_mean_pool)], 1)
    )
    with calkit.use_backend(backend):
        logits = model(graphs)
        ours, theirs = (
            torch.autograd.grad(z.square().mean(), list(model.parameters())) for z in (logits, expected)
        )
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.pyg(layers=False)
def test_it_learns_whatever_the_scale_of_the_features(graphs):
    scaled = replace(graphs, graph=graphs.graph.with_features(500 * graphs.graph.features + 9000))
    answers = fit(scaled, epochs=10)(scaled, TEST).argmax(1)
    assert (answers == graphs.labels[TEST]).float().mean() > 0.85


@pytest.mark.pyg(layers=False)
def test_it_learns_several_labels_with_some_missing(graphs):
    labels = torch.eye(3).long()[graphs.labels]
    labels[::5, 1] = -1
    several = replace(graphs, labels=labels)
    logits = fit(several, epochs=10)(several)
    assert calkit.evaluate(labels, logits=logits, nodes=TEST, multilabel=True)["map"] > 0.9


@pytest.mark.pyg(layers=False)
def test_the_best_validation_epoch_is_kept(graphs):
    noisy = replace(graphs, labels=torch.arange(120) * 7 % 11 % 3)
    seen = []

    def right(model):
        return (model(noisy, VALIDATION).argmax(1) == noisy.labels[VALIDATION]).sum()

    model = fit(noisy, epochs=15, on_epoch=lambda epoch, model: seen.append(right(model)))
    assert len(seen) == 15 and right(model) == max(seen) > seen[-1]


@pytest.mark.pyg(layers=False)
def test_training_follows_the_seed_and_never_reads_test_graphs(graphs):
    features, labels = graphs.graph.features.clone(), graphs.labels.clone()
    features[graphs.offsets[TEST[0]] :], labels[TEST] = 77, 0
    altered = replace(graphs, graph=graphs.graph.with_features(features), labels=labels)
    state = torch.get_rng_state()
    assert torch.equal(fit(graphs)(graphs), fit(altered)(graphs))
    assert not torch.equal(fit(graphs)(graphs), fit(graphs, seed=1)(graphs))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.pyg(layers=False)
def test_graphs_without_features_are_told_apart_by_degree():
    path, empty = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), []
    bare = GraphSet.from_graphs([(path, 3), (empty, 3)] * 60, [0, 1] * 60)
    assert torch.equal(fit(bare, epochs=10)(bare).argmax(1), bare.labels)


def test_bad_settings(graphs):
    with pytest.raises(calkit.InputError, match="cannot classify whole graphs"):
        fit_pooled("gat", graphs, train=TRAIN, validation=VALIDATION)
    with pytest.raises(calkit.InputError, match="overlap in 70"):
        fit_pooled("gcn", graphs, train=TRAIN, validation=TRAIN)


@pytest.mark.gpu
@pytest.mark.pyg(layers=False)
def test_cuda_agrees_with_the_cpu(graphs):
    on_gpu = graphs.to("cuda")
    torch.testing.assert_close(fit(on_gpu)(on_gpu).cpu(), fit(graphs)(graphs), atol=1e-2, rtol=1e-2)


def test_a_pyg_that_does_not_import_is_named(graphs, broken_pyg):
    with pytest.raises(calkit.InputError, match=r"needs PyG.*does not import"):
        fit(graphs)
