"""What the defaults of GETS and CaGCN promise, and their presets beside the released code's scores."""

import numpy as np
import pytest
import torch

import calkit
from calkit.data import generate_dataset, load_dataset, random_split


@pytest.fixture(scope="module")
def by_degree():
    """A featureless graph whose right temperature falls with the degree."""
    graph = generate_dataset(4000, 24_000, 0, 3).graph
    generator = torch.Generator().manual_seed(0)
    truth = 2 * torch.randn(4000, 3, generator=generator)
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    return graph, truth * 6 / graph.in_degree[:, None], labels


def scored(spec, graph, logits, labels, calibration, test, train=None, **options):
    model = calkit.calibrator(spec, **options).fit(
        graph, logits, labels, calibration=calibration, train=train
    )
    probs = model.predict_proba(graph, logits)
    return model, probs, calkit.evaluate(labels, probs=probs, nodes=test)["nll"]


@pytest.mark.slow
def test_the_degree_embedding_is_trained_and_no_prediction_changes(by_degree):
    graph, logits, _ = by_degree
    nodes = torch.arange(2500), torch.arange(2500, 4000)
    model, probs, nll = scored("gets:inputs=structure", *by_degree, *nodes)
    assert nll < 0.97 * scored("ts", *by_degree, *nodes)[2]
    assert torch.equal(probs.argmax(1), logits.argmax(1))
    untrained = scored("gets:inputs=structure", *by_degree, *nodes, max_epochs=1)[0]
    (key,) = (key for key in model.module.state_dict() if "experts" in key and key.endswith("embedding"))
    assert (model.module.state_dict()[key] - untrained.module.state_dict()[key]).abs().max() > 0.05
    torch.testing.assert_close(
        model.predict_proba(graph, logits + torch.randn(4000, 1)), probs, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("spec", ["cagcn", "gets:inputs=[logits,features],backbone=gin,layers=1"])
def test_with_nothing_to_gain_it_is_temperature_scaling(spec, toy):
    job = (toy.graph, toy.logits, toy.labels, toy.calibration[:45], toy.test)
    torch.testing.assert_close(scored(spec, *job)[1], scored("ts", *job)[1])


def test_the_training_nodes_play_no_part_by_default(by_degree):
    nodes = torch.arange(1000), torch.arange(3000, 4000)
    alone = scored("gets", *by_degree, *nodes, max_epochs=20)[0]
    beside = scored("gets", *by_degree, *nodes, train=torch.arange(1000, 2000), max_epochs=20)[0]
    assert torch.equal(alone.history["stopping"], beside.history["stopping"])
    assert alone.expert_names == ["logits", "degree", "logits+degree"]


@pytest.mark.parametrize("structure", ["centrality", "node2vec"])
def test_other_structural_inputs(structure, toy):
    job = (toy.graph, toy.logits, toy.labels, toy.calibration, toy.test)
    model = scored("gets", *job, structure=structure, inputs=["structure"] * 2, max_epochs=3)[0]
    values = model.module.mixture.experts[0].first.readers[0].values(calkit.Context(toy.graph, toy.logits))
    if structure == "centrality":
        import networkx

        ranks = networkx.pagerank(networkx.DiGraph(toy.graph.edge_index.T.tolist()), tol=1e-10)
        np.testing.assert_allclose(values[:, 1].exp() / 300, [ranks[node] for node in range(300)], rtol=1e-3)
        return
    nearest = torch.cdist(values, values).topk(2, largest=False).indices[:, 1]
    assert (toy.labels[nearest] == toy.labels).float().mean() > 0.6
    with pytest.raises(calkit.InputError, match="belong to the graph"):
        model.predict_proba(calkit.Graph(toy.edge_index[:, 9:], 300, toy.features), toy.logits)


def test_the_margin_regulariser():
    logits = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]]).log()
    value = calkit.calibrator("cagcn", margin=0.5).regulariser(logits, torch.tensor([0, 2]))
    assert float(value) == pytest.approx(0.5 * ((1 - 0.5) + 0.1) / 2)


def mean_nll(spec, name, data_dir):
    data, stored = load_dataset(data_dir / f"{name}.npz"), np.load(data_dir.parent / "golden" / "logits.npz")
    nlls = []
    for run, logits in enumerate(stored[name]):
        train, calibration, test = random_split(data.labels, run)
        nlls.append(scored(spec, data.graph, logits, data.labels, calibration, test, train, seed=run)[2])
    return np.mean(nlls)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("pubmed", 0.03), ("citeseer", 0.1)])
@pytest.mark.parametrize("method", ["cagcn", "gets"])
def test_presets_score_as_the_released_code_does(method, name, tolerance, data_dir, golden):
    released = golden("released_scores")[name][method]["nll"]
    assert mean_nll(f"{method}:preset=paper/{name}", name, data_dir) == pytest.approx(released, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("cora", 1.02), ("pubmed", 0.98)])
def test_default_gets_against_temperature_scaling(name, most, data_dir):
    assert mean_nll("gets", name, data_dir) <= most * mean_nll("ts", name, data_dir)
