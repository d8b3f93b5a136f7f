"""A result depends on the arguments as they were at the call, and on nothing else in the process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest
import torch

import calkit
from calkit.classifiers import train_classifier
from calkit.utils.private_draws import private_draws

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")

RELEASED = "gets:max_epochs=5,preset=paper/cora"


def fit(spec, toy, **changes):
    arguments = {name: getattr(toy, name) for name in ("graph", "logits", "labels", "calibration", "train")}
    return calkit.calibrator(spec).fit(**arguments | changes)


def calibrate(spec, toy, **changes):
    return fit(spec, toy, **changes).predict_proba(changes.get("graph", toy.graph), toy.logits)


def test_logits_refilled_in_place_are_fitted_afresh(toy):
    everyone = {"calibration": torch.arange(60, 300)}
    buffer = toy.logits.flip(0)
    fit(RELEASED, toy, logits=buffer, **everyone)
    refilled = calibrate(RELEASED, toy, logits=buffer.copy_(toy.logits), **everyone)
    assert torch.equal(refilled, calibrate(RELEASED, toy, **everyone))


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_prediction_outlives_its_input(toy, multilabel):
    labels = torch.eye(4)[toy.labels] if multilabel else toy.labels
    model, buffer = fit("ts", toy, labels=labels, multilabel=multilabel), toy.logits.clone()
    result = model.predict(None, buffer)
    buffer.neg_()
    assert torch.equal(result.confidence, model.predict(None, toy.logits).confidence)
    assert torch.equal(result.answers, (toy.logits > 0).long() if multilabel else toy.logits.argmax(1))


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


SURROUNDINGS = [float64_by_default, torch.inference_mode, lambda: torch.autocast("cpu")]


@pytest.mark.parametrize("surroundings", SURROUNDINGS, ids=["float64", "inference", "autocast"])
@pytest.mark.parametrize("spec", ["sms", "evidence", "gats:max_epochs=5", RELEASED + ",structure=node2vec"])
def test_torchs_global_settings_change_nothing(toy, tmp_path, spec, surroundings):
    expected = calibrate(spec, toy)
    with surroundings():
        toy.logits, toy.calibration = toy.logits.clone(), toy.calibration.clone()
        graph = calkit.Graph(toy.edge_index, features=toy.features.clone())
        fit(spec, toy, graph=graph).save(tmp_path / "model", embed_labels=True)
        new_graph = calkit.Graph(toy.edge_index, features=toy.features.to_sparse())
        probs = calkit.load(tmp_path / "model").predict_proba(new_graph, toy.logits)
    torch.testing.assert_close(probs, expected)


@pytest.mark.parametrize("surroundings", SURROUNDINGS[:2], ids=["float64", "inference"])
@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_they_do_not_change_a_classifier_either(toy, name, surroundings):
    def logits(graph):
        sets = {"train": toy.train.clone(), "validation": toy.calibration.clone()}
        return train_classifier(name, graph, toy.labels, 4, **sets, epochs=3)

    with surroundings():
        found = logits(calkit.Graph(toy.edge_index, features=toy.features.clone()))
    torch.testing.assert_close(found, logits(toy.graph))


def test_fits_in_threads_are_the_fits_made_alone(toy):
    expected, random_state = calibrate(RELEASED, toy), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(probs, expected) for probs in pool.map(calibrate, [RELEASED] * 8, [toy] * 8))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("spec", ["ts", "evidence", RELEASED])
def test_the_logits_device_counts_and_not_the_default_one(toy, spec):
    with torch.device("meta"):
        probs = calibrate(spec, toy)
    assert torch.equal(probs, calibrate(spec, toy))


def test_a_calibrator_that_reads_no_labels_keeps_none_to_be_pickled(toy):
    assert fit("gats:max_epochs=1", toy).fitted.known is None


@pytest.mark.parametrize("form", [torch.clone, lambda x: x * (x > 1)], ids=["dense", "sparse"])
def test_labels_are_not_lent_to_as_many_other_items_without_edges(toy, form):
    fitted, again, others = (calkit.Graph([], features=form(x)) for x in (*[toy.features] * 2, -toy.features))
    model = fit("evidence", toy, graph=fitted)
    assert torch.equal(model.predict_proba(again, toy.logits), model.predict_proba(fitted, toy.logits))
    with pytest.raises(calkit.InputError, match="not the graph that it was fitted on"):
        model.predict_proba(others, toy.logits)


@pytest.mark.parametrize("spec", [RELEASED, "wats:max_epochs=20", "evidence"])
def test_another_threads_draws_change_no_fit_and_are_not_repeated(toy, spec):
    expected, stop, drawn = calibrate(spec, toy), threading.Event(), []

    def draw():
        while not stop.wait(1e-4):
            drawn.append(torch.randint(2**62, ()).item())

    (thread := threading.Thread(target=draw)).start()
    try:
        found = calibrate(spec, toy)
    finally:
        stop.set()
        thread.join()
    assert torch.equal(found, expected) and len(set(drawn)) == len(drawn) > 0


def test_private_draws_are_those_of_a_seeded_default_generator():
    def draws():
        x, functional = torch.nn.Linear(3, 5).weight.detach(), torch.nn.functional
        parts = [
            x,
            functional.dropout(x),
            torch.rand_like(x),
            torch.randperm(9),
            functional.rrelu(x, training=True),
        ]
        return [*parts, torch.distributions.Beta(1.0, 2.0).sample(), torch.nn.init.orthogonal_(x.clone())]

    torch.manual_seed(5)
    expected, state = draws(), torch.get_rng_state()
    with private_draws([torch.default_generator], 5):
        found = draws()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "form", [torch.clone, lambda x: x.numpy().copy(), lambda x: x * (x > 1), lambda x: x.double()]
)
@pytest.mark.parametrize("spec", ["evidence", "gets:max_epochs=2"])
def test_features_refilled_in_place_are_refused(toy, spec, form):
    features = form(toy.features)
    graph = calkit.Graph(toy.edge_index, features=features)
    model = fit(spec, toy, graph=graph)
    features[7] = features[8] + 1
    with pytest.raises(calkit.InputError, match="changed in place"):
        model.predict_proba(graph, toy.logits)
    with pytest.raises(calkit.InputError, match="changed in place"):
        fit(spec, toy, graph=graph)
    fit(spec, toy, graph=graph.with_features(features))


def test_a_data_frame_refilled_in_place_is_refused_too(toy):
    frame = pd.DataFrame(toy.features.numpy())
    model = fit("evidence", toy, graph=(graph := calkit.Graph(toy.edge_index, features=frame)))
    frame.iloc[7, 0] += 1
    with pytest.raises(calkit.InputError, match="changed in place"):
        model.predict_proba(graph, toy.logits)
