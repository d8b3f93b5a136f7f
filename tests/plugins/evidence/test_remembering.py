"""A second call on the same inputs reuses the first, and no other call does."""

import pytest
import torch

import calkit
from calkit_plugins.evidence.weighing import Weighing


@pytest.fixture
def model(toy):
    nodes = {"calibration": toy.calibration, "train": toy.train}
    return calkit.calibrator("evidence").fit(toy.graph, toy.logits, toy.labels, **nodes)


def test_equal_inputs_take_one_pass_and_give_separate_results(toy, model, monkeypatch):
    first = model.predict(toy.graph, toy.logits).logits
    expected = first.clone()
    first.zero_()
    monkeypatch.setattr(Weighing, "_pass", None)
    equal_graph = toy.graph.with_features(toy.features.clone())
    assert model.predict(equal_graph, toy.logits.clone()).logits.equal(expected)


def test_whatever_has_changed_is_read(toy, model):
    logits, known = toy.logits.clone(), model.fitted.known.clone()
    graphs = [toy.graph]
    changes = [
        lambda: logits.numpy().__imul__(1.1),
        lambda: known.numpy()[:9].fill(-1),
        lambda: graphs.append(toy.graph.with_features(toy.features + toy.features.roll(1, 1) / 9)),
        lambda: graphs.append(
            calkit.Graph(toy.edge_index[:, toy.edge_index.amin(0) > 5], 300, graphs[-1].features)
        ),
        lambda: model.module.temperature.mul_(1.1),
    ]
    for change in changes:
        before = model.predict_proba(graphs[-1], logits, known=known)
        change()
        assert not model.predict_proba(graphs[-1], logits, known=known).equal(before)


def test_a_warning_is_given_again(toy, model):
    known = torch.where(toy.labels == 1, 1, -1)
    for _ in range(2):
        with pytest.warns(calkit.CalibrationWarning, match="other class shares"):
            model.predict_proba(toy.graph, toy.logits, known=known)
