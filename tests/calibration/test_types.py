"""Calibrators and rules on graphs with several types."""

import pytest
import torch
from typed_graphs import PRINTS, WRITES

import calkit
from calkit import Graph


def fitted(method, papers, graph=None, **more):
    nodes = {"calibration": papers.calibration, "train": papers.train} | more
    return method.fit(graph or papers.graph, papers.logits, papers.labels, **nodes)


def nll(spec, papers, graph=None):
    probs = fitted(calkit.calibrator(spec), papers, graph).predict_proba(graph or papers.graph, papers.logits)
    return calkit.evaluate(papers.labels, probs=probs, nodes=papers.test, graph=papers.graph)["nll"]


def test_evidence_tells_a_useful_relation_from_a_useless_one(papers):
    venues_as_authors = papers.edges[PRINTS] + torch.tensor([[80], [0]])
    edges = {WRITES: torch.cat([papers.edges[WRITES], venues_as_authors], 1)}
    blurred = Graph.from_relations(edges, "paper", features={"paper": papers.features})
    assert nll("evidence", papers) < 0.9 * nll("evidence", papers, blurred) < 0.9 * nll("ts", papers)


@pytest.mark.filterwarnings("error::calkit.CalibrationWarning")
def test_many_nodes_of_other_types_do_not_pass_for_a_change_in_the_inputs(papers):
    tags = torch.stack([torch.arange(6000), torch.arange(6000) % 300])
    graph = Graph.from_relations(papers.edges | {("tag", "marks", "paper"): tags}, "paper")
    assert nll("evidence", papers, graph) < 0.5 * nll("ts", papers)


@pytest.mark.slow
@pytest.mark.parametrize("name", [entry.name for entry in calkit.Registry().entries("calibrator")])
def test_every_calibrator_works_and_is_saved(name, papers, tmp_path):
    is_iterative = name in ("cagcn", "gats", "wats", "hots")
    model = fitted(calkit.calibrator(name + ":max_epochs=5" * is_iterative), papers)
    model.save(tmp_path / "model", embed_labels=True)
    result = model.predict(papers.graph, papers.logits)
    assert {len(table) for table in (result.probs, *result.details.values())} == {300}
    with calkit.use_backend("portable"):
        loaded = calkit.load(tmp_path / "model").predict_proba(papers.graph, papers.logits)
    torch.testing.assert_close(loaded, result.probs, rtol=0, atol=1e-3)


def test_a_missing_relation_is_named(papers):
    model = fitted(calkit.calibrator("evidence"), papers, weights=torch.arange(300.0))
    fewer = Graph.from_relations({WRITES: papers.edges[WRITES]}, "paper", features={"paper": papers.features})
    with pytest.raises(calkit.InputError, match="'prints'"):
        model.predict(fewer, papers.logits, known=papers.labels)
    assert model.predict_proba(papers.graph, papers.logits, prior="estimate").shape == (300, 4)


def test_rules_and_cross_validation(papers):
    rule = fitted(calkit.rule("sets", coverage=0.8, score="daps", by="degree", bands=2), papers)
    assert (
        rule.decide(papers.graph, papers.logits)[papers.test, papers.labels[papers.test]].float().mean() > 0.7
    )
    check = calkit.cross_validate(
        "evidence", papers.graph, papers.logits, papers.labels, calibration=papers.calibration
    )
    assert check["verdict"] == "helped"


@pytest.mark.pyg
@pytest.mark.parametrize("form", ["to_hetero", "dicts", "data"])
def test_calibrate_model(form, papers):
    from torch_geometric.data import HeteroData
    from torch_geometric.nn import GraphSAGE, to_hetero
    from torch_geometric.transforms import ToUndirected

    class Dicts(torch.nn.Module):
        def forward(self, x_dict, edge_index_dict):
            return papers.logits

    class Whole(torch.nn.Module):
        def forward(self, data):
            return papers.logits

    data = HeteroData(paper={"x": papers.features, "y": papers.labels})
    data["author"].x, data["venue"].x = torch.ones(80, 3), torch.eye(60)
    for relation, edges in papers.edges.items():
        data[relation].edge_index = edges
    data[WRITES].edge_weight = torch.rand(600, generator=torch.Generator().manual_seed(0))
    data = ToUndirected()(data)
    model = {"dicts": Dicts(), "data": Whole()}.get(form) or to_hetero(
        GraphSAGE((-1, -1), 4, 1), data.metadata()
    )
    inputs, graph = (
        (data,) if form == "data" else (data.x_dict, data.edge_index_dict),
        Graph.from_pyg(data, node_type="paper"),
    )
    logits = model(*inputs)["paper"].detach() if form == "to_hetero" else papers.logits
    expected = calkit.calibrator("evidence").fit(graph, logits, papers.labels, calibration=papers.calibration)
    output = calkit.calibrate_model(model, data, node_type="paper", calibration=papers.calibration)(*inputs)
    output = output["paper"] if form == "to_hetero" else output
    torch.testing.assert_close(output.exp(), expected.predict_proba(graph, logits))
