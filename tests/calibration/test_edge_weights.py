"""Calibrators on weighted graphs."""

import pytest
import torch

import calkit
from calkit import Graph

ON_GRAPHS = ["evidence", "correct_smooth", "gets"]


def with_faint_edges(toy, weight=1e-4):
    edges = toy.edge_index.unique(dim=1)
    noise = torch.randint(300, (2, 10 * edges.shape[1]), generator=torch.Generator().manual_seed(1))
    weights = torch.cat([torch.ones(edges.shape[1]), torch.full((noise.shape[1],), weight)])
    noise[1] = (noise[0] + 1 + noise[1] % 299) % 300
    return Graph(torch.cat([edges, noise], 1), 300, toy.features, weights=weights)


def fitted(spec, graph, toy):
    return calkit.calibrator(spec).fit(
        graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train
    )


def nll(spec, graph, toy):
    probs = fitted(spec, graph, toy).predict_proba(graph, toy.logits)
    return calkit.evaluate(toy.labels, probs=probs, nodes=toy.test)["nll"]


@pytest.mark.parametrize("spec", ON_GRAPHS)
def test_many_faint_edges_cost_little_of_the_gain(spec, toy):
    plain, clean = nll("ts", None, toy), nll(spec, toy.graph, toy)
    assert nll(spec, with_faint_edges(toy), toy) - clean < 0.1 * (plain - clean)


def test_a_saved_calibrator_keeps_to_its_weights_on_either_back_end(toy, tmp_path):
    graph = with_faint_edges(toy, 0.05)
    model = fitted("evidence", graph, toy)
    model.save(tmp_path / "model", embed_labels=True)
    with calkit.use_backend("portable"):
        probs = calkit.load(tmp_path / "model").predict_proba(with_faint_edges(toy, 0.05), toy.logits)
    torch.testing.assert_close(probs, model.predict_proba(graph, toy.logits), rtol=0, atol=1e-4)
    with pytest.raises(calkit.InputError, match="not the graph that it was fitted on"):
        model.predict_proba(with_faint_edges(toy, 0.5), toy.logits)


def test_paper_presets_ignore_weights(toy):
    graph, spec = with_faint_edges(toy), "gats:preset=paper/cora,max_epochs=3"
    plain = Graph(graph.edge_index, 300, toy.features)
    expected = fitted(spec, plain, toy).predict_proba(plain, toy.logits)
    assert fitted(spec, graph, toy).predict_proba(graph, toy.logits).equal(expected)


@pytest.mark.slow
def test_every_calibrator_and_rule_takes_weights_of_any_size(toy):
    weights = torch.randn(toy.edge_index.shape[1], generator=torch.Generator().manual_seed(0)).mul(12).exp()
    graph = Graph(toy.edge_index, 300, toy.features, weights=weights, self_loops=False)
    others = [
        "gets:structure=centrality",
        "gets:structure=node2vec",
        "gets:backbone=gat",
        "gets:backbone=gin",
    ]
    quick = [
        f"{spec}{',' if ':' in spec else ':'}max_epochs=3"
        for spec in ["cagcn", "gats", "wats", "hots", *others]
    ]
    for spec in ON_GRAPHS + quick:
        assert nll(spec, graph, toy) < 1.2 * nll("ts", None, toy), spec
    rule = calkit.rule("sets", coverage=0.8, score="daps", by="degree", bands=2)
    rule.fit(graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    assert rule.decide(graph, toy.logits)[toy.test, toy.labels[toy.test]].float().mean() > 0.7


@pytest.mark.pyg
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def test_calibrate_model_reads_the_weights_of_data_even_if_the_model_does_not(name, toy):
    import torch_geometric.nn
    from torch_geometric.data import Data

    weights = torch.rand(toy.edge_index.shape[1], generator=torch.Generator().manual_seed(0))
    data = Data(toy.features, toy.edge_index, y=toy.labels, edge_weight=weights)
    model, inputs = getattr(torch_geometric.nn, name)(10, 4, 1), (data.x, data.edge_index)
    inputs += (weights,) * model.supports_edge_weight
    for read in (True, False):
        graph, logits = Graph.from_pyg(data, weights=None if read else False), model(*inputs).detach()
        expected = calkit.calibrator("evidence").fit(graph, logits, data.y, calibration=toy.calibration)
        wrapped = calkit.calibrate_model(model, data, calibration=toy.calibration, edge_weights=read)
        torch.testing.assert_close(wrapped(*inputs).exp(), expected.predict_proba(graph, logits))
