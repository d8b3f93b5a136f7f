"""Class-weighted models, few labels, and inputs that are lopsided, copied or out of order."""

import math
import warnings

import pytest
import torch
from generated import communities, fit, nll

import calkit
from calkit.data import load_dataset, random_split


@pytest.fixture(scope="module", params=[(0.4, 0.3, 0.2, 0.1), (0.8, 0.2)], ids=["four", "two"])
def data(request):
    data = communities(0, shares=request.param, signal=1.5)
    data.model, data.order = (
        fit("evidence", data),
        torch.randperm(3000, generator=torch.Generator().manual_seed(1)),
    )
    data.ts = nll(data, fit("ts", data).predict_proba(None, data.logits))
    return data


@pytest.mark.parametrize("with_graph", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_model_trained_on_balanced_classes_gets_the_true_prevalence(seed, with_graph):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.arange(4000) % 20 == 0).long()
    x = torch.randn(4000, generator=generator) + 2 * labels
    graph = calkit.Graph(torch.randint(4000, (2, 8000), generator=generator), 4000, x) if with_graph else None
    model = calkit.calibrator("evidence").fit(graph, 2 * x - 2, labels, calibration=range(1000))
    probs, flagged = model.predict_proba(graph, 2 * x - 2)[1000:, 1], x[1000:] > 1
    assert probs.mean().item() == pytest.approx(0.05, abs=0.01)
    truth = (2 * x[1000:] - 2 + math.log(0.05 / 0.95)).sigmoid()
    assert probs[flagged].mean().item() == pytest.approx(truth[flagged].mean().item(), abs=0.04)


@pytest.mark.slow
@pytest.mark.pyg
def test_a_class_weighted_graphsage_on_tolokers_ranks_no_worse(data_dir):
    from torch_geometric.nn import GraphSAGE

    data = load_dataset(data_dir / "tolokers.npz")
    (train, calibration, test), x = random_split(data.labels, 100), data.graph.features.to_dense()
    x, edges = (x - x.mean(0)) / x.std(0), data.graph.adjacency
    adjacency = torch.sparse_csr_tensor(
        edges.offsets, edges.indices.long(), edges.entry_values(), edges.shape
    )
    torch.manual_seed(0)
    model, targets = GraphSAGE(10, 16, 2, 1), data.labels[train].float()
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - targets).sum() / targets.sum())
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        loss(model(x, adjacency)[train, 0], targets).backward()
        optimizer.step()
    logits = model(x, adjacency).detach()
    calibrator = calkit.calibrator("evidence").fit(
        data.graph, logits, data.labels, calibration=calibration, train=train
    )
    probs = calibrator.predict_proba(data.graph, logits)
    before, after = (
        calkit.evaluate(data.labels, nodes=test, **each) for each in ({"logits": logits}, {"probs": probs})
    )
    assert after["average_precision"] >= before["average_precision"]
    assert after["ece_positive"] < 0.03 < before["ece_positive"]
    assert ((probs[:, 1] - 0.5).abs() < 0.001).float().mean() < 0.01


def test_labels_that_cannot_be_right_are_refused_with_their_likely_cause(data):
    classes = data.logits.shape[1]
    cases = [
        (data.known >= 0, "mask"),
        ((data.known >= 0).long(), "mask"),
        (data.known[data.order], "same order of rows"),
        (data.known.clamp(min=0), "written as 0"),
        (data.known.where(data.known < 0, (data.known + 1) % classes), "same numbers for the classes"),
    ]
    for known, cause in cases:
        with pytest.raises(calkit.InputError, match=cause):
            data.model.predict_proba(data.graph, data.logits, known=known)


@pytest.mark.parametrize("share", [0, 0.1, 0.3])
def test_lopsided_labels_are_no_worse_than_temperature_scaling(data, share):
    known = data.known.where((data.known == 1) | (data.order < share * 3000), -1)
    with pytest.warns(calkit.CalibrationWarning, match="other class shares"):
        probs = data.model.predict_proba(data.graph, data.logits, known=known)
    assert nll(data, probs) < data.ts
    assert probs[:, 1].mean().item() == pytest.approx((data.labels == 1).float().mean().item(), abs=0.03)


@pytest.mark.parametrize("shuffled", ["edges", "features"])
def test_inputs_in_another_order_are_hardly_used(data, shuffled):
    edges = data.order[data.edge_index] if shuffled == "edges" else data.edge_index
    features = data.features[data.order] if shuffled == "features" else data.features
    with pytest.warns(calkit.CalibrationWarning, match=shuffled):
        probs = data.model.predict_proba(
            calkit.Graph(edges, 3000, features, undirected=True), data.logits, known=data.known
        )
    assert nll(data, probs) < 1.02 * data.ts


@pytest.mark.parametrize(("n", "known"), [(3000, 0.3), (6000, 0.15), (1000, 0.3), (3000, 1.0), (3000, 0.05)])
def test_another_graph_of_the_same_kind_raises_no_alarm(data, n, known):
    other = communities(n, n, (0.4, 0.3, 0.2, 0.1) if data.logits.shape[1] == 4 else (0.8, 0.2), 1.5, known)
    other.test = torch.arange(n)
    with warnings.catch_warnings(action="error", category=calkit.CalibrationWarning):
        probs = data.model.predict_proba(other.graph, other.logits, known=other.known)
    assert nll(other, probs) < 0.95 * nll(other, other.logits.softmax(1))


def test_a_graph_that_has_grown_dense_raises_no_alarm(data):
    pairs = torch.randint(3000, (2, 150_000), generator=torch.Generator().manual_seed(0))
    graph = calkit.Graph(
        pairs[:, data.labels[pairs[0]] == data.labels[pairs[1]]], 3000, data.features, undirected=True
    )
    with warnings.catch_warnings(action="error", category=calkit.CalibrationWarning):
        assert nll(data, data.model.predict_proba(graph, data.logits, known=data.known)) < data.ts


@pytest.mark.parametrize("spec", ["evidence", "gets", "correct_smooth"])
def test_copies_are_left_out_together(spec):
    """The features and the edges are noise, so that a copy's label would be all that they could tell."""
    data, generator = communities(0, 600), torch.Generator().manual_seed(0)
    features, edges = (
        (torch.rand(600, 300, generator=generator) < 0.05).float(),
        torch.randint(600, (2, 900), generator=generator),
    )
    copied = data.nodes["calibration"]
    rows, number = (
        torch.cat([torch.arange(600), copied]),
        torch.arange(600).index_copy(0, copied, 600 + torch.arange(60)),
    )
    edges = torch.cat(
        [edges, torch.stack([number[edges[0]], edges[1]]), torch.stack([edges[0], number[edges[1]]])], 1
    )
    data.graph, data.logits, data.labels = (
        calkit.Graph(edges, 660, features[rows], undirected=True),
        data.logits[rows],
        data.labels[rows],
    )
    data.nodes["calibration"] = torch.cat([copied, torch.arange(600, 660)])
    probs = fit(spec, data).predict_proba(data.graph, data.logits)
    assert nll(data, probs) < 1.01 * nll(data, fit("ts", data).predict_proba(None, data.logits))
    data.test = data.nodes["calibration"]
    assert nll(data, probs) > 0.8 * nll(data, data.logits.softmax(1))


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.parametrize("signal", [1, 2.5])
def test_twenty_nodes_do_not_spoil_a_calibrated_model(signal):
    data = communities(0, signal=signal)
    draws = [
        fit("evidence", data, graph=None, train=None, calibration=range(i, i + 20)) for i in range(0, 900, 20)
    ]
    mean = sum(nll(data, model.predict_proba(None, data.logits)) for model in draws) / len(draws)
    assert mean < 1.02 * nll(data, data.logits.softmax(1))


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.parametrize("with_graph", [True, False])
def test_a_class_without_calibration_nodes_is_still_predicted(data, with_graph):
    graph, nodes = data.graph if with_graph else None, data.nodes["calibration"]
    model = fit("evidence", data, graph=graph, calibration=nodes[data.labels[nodes] != 1])
    theirs = data.test[data.labels[data.test] == 1]
    before, after = (
        (each[theirs].argmax(1) == 1).float().mean()
        for each in (data.logits, model.predict_proba(graph, data.logits))
    )
    assert after > 0.9 * before
