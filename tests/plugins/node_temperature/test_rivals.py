"""WATS, HoTS and Correct and Smooth, against their formulas and against PyTorch Geometric."""

import math

import pytest
import torch
from torch.nn.functional import softplus

import calkit


def fitted(toy, spec, labels=None):
    labels = toy.labels if labels is None else labels
    return calkit.calibrator(spec).fit(
        toy.graph, toy.logits, labels, calibration=toy.calibration, train=toy.train
    )


def normalised_adjacency(toy):
    adjacency = torch.eye(300).index_put_(tuple(toy.edge_index), torch.ones(()))
    degree = adjacency.sum(1, keepdim=True)
    return adjacency / (degree * degree.T).sqrt(), degree


@torch.no_grad()
def test_wats_follows_its_formula(toy):
    model = fitted(toy, "wats:preset=paper/cora,max_epochs=10")
    adjacency, degree = normalised_adjacency(toy)
    # A Chebyshev polynomial of a matrix is cos(k arccos x) at its eigenvalues.
    values, vectors = torch.linalg.eigh(-adjacency.double())
    k = torch.arange(5)
    polynomials = (k * values.clamp(-1, 1).arccos()[:, None]).cos() * (-0.4 * k).exp()
    terms = (vectors @ (polynomials * (vectors.T @ (2 * degree.double()).log1p()))).float()
    t = model.module.last(model.module.first(terms / terms.abs().sum(1, keepdim=True)).relu())
    torch.testing.assert_close(model.predict(toy.graph, toy.logits).logits, toy.logits / (softplus(t) + 1e-6))


@torch.no_grad()
def test_hots_follows_its_formula(toy):
    model = fitted(toy, "hots:preset=paper/cora,max_epochs=10,homophily_epochs=50")
    (adjacency, _), gcn = normalised_adjacency(toy), model.module.homophily
    hidden = (adjacency @ toy.features @ gcn.first.layer.readers[0].weight + gcn.first.bias).relu()
    h = (adjacency @ hidden @ gcn.weight + gcn.bias).sigmoid()[:, 0]
    share = (toy.labels[toy.edge_index[0]] == toy.labels[toy.edge_index[1]]).float().mean()
    assert abs(h.mean() - share) < 0.1
    e = torch.distributions.Categorical(logits=toy.logits).entropy() / math.log(4)
    t0, beta, alpha = softplus(model.module.coefficients) + torch.tensor([0.1, 0.01, 0.01])
    t = (
        t0
        + beta
        * (8 * math.log(4) * (1 - e).clamp(min=0.001)).sqrt()
        / (((h - 0.25) / 0.75).abs() + 0.02) ** alpha
    )
    torch.testing.assert_close(
        model.predict(toy.graph, toy.logits).logits, toy.logits / t.clamp(0.05, 50)[:, None]
    )


def test_hots_estimates_homophily_without_calibration_labels(toy):
    spec, shuffled = "hots:max_epochs=1,homophily_epochs=5", toy.labels.index_fill(0, toy.calibration[:9], 0)
    states = [fitted(toy, spec, labels).module.homophily.state_dict() for labels in (toy.labels, shuffled)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["wats", "hots"])
def test_untrained_they_are_temperature_scaling(name, toy):
    probs = fitted(toy, f"{name}:max_epochs=1,lr=1e-9").predict_proba(toy.graph, toy.logits)
    expected = fitted(toy, "ts").predict_proba(None, toy.logits)
    nll = [calkit.evaluate(toy.labels, probs=each, nodes=toy.test)["nll"] for each in (probs, expected)]
    assert nll[0] == pytest.approx(nll[1], rel=1e-4)


@pytest.mark.pyg
def test_correct_smooth_is_that_of_pyg(toy):
    from torch_geometric.nn import CorrectAndSmooth

    model, seen = fitted(toy, "correct_smooth:preset=paper/cora"), torch.arange(160)
    theirs, given = CorrectAndSmooth(50, 0.8, 50, 0.8), (toy.labels[seen], seen, toy.graph.edge_index)
    smoothed = theirs.smooth(theirs.correct(toy.logits.softmax(1), *given), *given)
    expected = ((smoothed + 1e-6).log() / model.module.temperature).softmax(1)
    probs = model.predict_proba(toy.graph, toy.logits)
    torch.testing.assert_close(probs[toy.test], expected[toy.test], rtol=0, atol=1e-4)


@pytest.mark.parametrize("spec", ["correct_smooth", "correct_smooth:preset=paper/cora"])
def test_correct_smooth_hides_a_nodes_own_label(spec, toy):
    model, known, node = fitted(toy, spec), toy.labels.index_fill(0, toy.test, -1), toy.calibration[0]
    before = model.predict_proba(toy.graph, toy.logits)
    after = model.predict_proba(toy.graph, toy.logits, known=known.index_fill(0, node, (known[node] + 1) % 4))
    assert after[node].equal(before[node]) and not after.allclose(before)
