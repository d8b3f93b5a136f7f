"""Inputs that break other libraries, for every registered calibrator."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch

import calkit
from calkit import CalibrationWarning, Graph, InputError

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")


def fit(spec, toy, **changes):
    arguments = {name: getattr(toy, name) for name in ("graph", "logits", "labels", "calibration", "train")}
    return calkit.calibrator(spec).fit(**arguments | changes)


def calibrate(spec, toy, **changes):
    scores = {name: changes[name] for name in ("logits", "probs") if name in changes} or {
        "logits": toy.logits
    }
    return fit(spec, toy, **changes).predict_proba(changes.get("graph", toy.graph), **scores)


def assert_are_probabilities(probs, shape=(300, 4)):
    assert probs.shape == shape
    assert (probs >= 0).all()
    torch.testing.assert_close(probs.sum(1), torch.ones(shape[0], dtype=probs.dtype))


def nll(probs, labels, nodes):
    return -probs[nodes, labels[nodes]].log().mean()


def known_labels(toy, nodes=300):
    known = torch.full((nodes,), -1)
    known[:160] = toy.labels[:160]
    return known


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("margin", "right", "rows", "expected"), [(2, 3, 4, 1.82048), (200, 3, 4, 182.048), (0.5, 9, 10, 0.22756)]
)
def test_temperatures_known_in_closed_form(dtype, margin, right, rows, expected):
    logits, labels = torch.tensor([[margin, 0]] * rows, dtype=dtype), (torch.arange(rows) >= right).long()
    scaled = (
        calkit.calibrator("ts")
        .fit(None, logits, labels, calibration=range(rows))
        .predict(None, logits)
        .logits
    )
    assert margin / (scaled[0, 0] - scaled[0, 1]).item() == pytest.approx(expected, rel=1e-4)


def test_nll_on_the_calibration_set_does_not_rise(spec, toy):
    before = nll(toy.logits.softmax(1), toy.labels, toy.calibration)
    assert nll(calibrate(spec, toy), toy.labels, toy.calibration) <= before


def test_huge_logits_stay_in_log_space(spec, toy):
    logits = toy.logits * 400
    calibrated = fit(spec, toy, logits=logits).predict(toy.graph, logits).logits
    scores = [calkit.evaluate(toy.labels, logits=z, nodes=toy.test)["nll"] for z in (calibrated, logits)]
    assert scores[0] < scores[1] / 2


@pytest.mark.parametrize("offset", [0, 1], ids=["all right", "all wrong"])
def test_a_one_sided_calibration_set_warns_and_stays_usable(spec, toy, offset):
    labels = toy.labels.clone()
    labels[toy.calibration] = (toy.logits.argmax(1)[toy.calibration] + offset) % 4
    with pytest.warns(CalibrationWarning):
        model = fit(spec, toy, labels=labels)
    probs = model.predict_proba(toy.graph, toy.logits)
    assert nll(probs, toy.labels, toy.test).isfinite()
    if model.keeps_predictions:
        assert torch.equal(probs.argmax(1), toy.logits.argmax(1))


def test_the_caller_says_whether_values_are_logits(spec, toy):
    with pytest.raises(InputError, match="logits="):
        fit(spec, toy, logits=None, probs=toy.logits)
    with pytest.warns(CalibrationWarning, match="probs="):
        fit(spec, toy, logits=toy.logits.softmax(1))


def test_probabilities_of_zero_and_one(spec, toy):
    probs = toy.logits.softmax(1)
    probs[::9] = torch.eye(4)[0]
    calibrated = calibrate(spec, toy, logits=None, probs=probs)
    assert_are_probabilities(calibrated)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_widened(spec, toy, dtype):
    logits = toy.logits.to(dtype)
    assert torch.equal(calibrate(spec, toy, logits=logits), calibrate(spec, toy, logits=logits.float()))


def test_arrays_masks_and_float_columns_give_the_same_result(spec, toy):
    labels = toy.labels.double()[:, None].numpy()
    labels[160:230], labels[230:] = -1, np.nan
    as_numpy = calibrate(
        spec,
        toy,
        graph=Graph(toy.edge_index.int().numpy(), 300, toy.features.numpy()),
        logits=np.asfortranarray(toy.logits),
        labels=labels,
        calibration=np.isin(np.arange(300), toy.calibration),
        train=toy.train.tolist()[::-1],
    )
    torch.testing.assert_close(as_numpy, calibrate(spec, toy))


def test_one_column_is_two_classes(spec, toy):
    margin, labels = toy.logits[:, :1] - 0.5, (toy.labels == 0).long()
    expected = calibrate(spec, toy, logits=torch.cat([torch.zeros(300, 1), margin], 1), labels=labels)
    assert_are_probabilities(expected, (300, 2))
    assert torch.equal(calibrate(spec, toy, logits=margin, labels=labels), expected)


def test_a_class_absent_from_the_calibration_set(spec, toy):
    probs = calibrate(spec, toy, calibration=toy.calibration[toy.labels[toy.calibration] != 3])
    assert_are_probabilities(probs)
    assert probs.min() > 0
    before, after = ((z.argmax(1) == toy.labels)[toy.test].float().mean() for z in (toy.logits, probs))
    assert after > before - 0.05


def test_nodes_whose_logits_are_all_equal(spec, toy):
    toy.logits[[3, 70, 200]] = torch.tensor([[0.0], [2.0], [-5.0]])
    assert_are_probabilities(calibrate(spec, toy))


@pytest.mark.parametrize("shape", ["isolated", "no edges", "hub"])
def test_odd_graphs_give_finite_and_repeatable_results(spec, toy, shape):
    edges, copies = {
        "isolated": (toy.edge_index[:, :40], 1),
        "no edges": (toy.edge_index[:, :0], 1),
        "hub": (torch.stack([torch.arange(10_001), torch.full((10_001,), 70)]), 34),
    }[shape]
    changes = {
        "graph": Graph(edges, 300 * copies, toy.features.repeat(copies, 1), undirected=True),
        "logits": toy.logits.repeat(copies, 1),
        "labels": toy.labels.repeat(copies),
    }
    probs = calibrate(spec, toy, **changes)
    assert_are_probabilities(probs, (300 * copies, 4))
    assert torch.equal(probs, calibrate(spec, toy, **changes))


def test_repeated_edges_and_self_loops_change_nothing(spec, toy):
    edges = torch.cat([toy.edge_index.flip(1), toy.edge_index[:, ::3], torch.arange(50).repeat(2, 2)], 1)
    assert torch.equal(calibrate(spec, toy, graph=Graph(edges, 300, toy.features)), calibrate(spec, toy))


def spoilt(values, rows, value):
    values = values.clone()
    values[rows] = value
    return values


BAD = {
    "missing label": (lambda toy: {"labels": spoilt(toy.labels, 77, -1)}, "77 has no label"),
    "label too large": (lambda toy: {"labels": spoilt(toy.labels, 77, 4)}, "77 has the label 4"),
    "nan": (lambda toy: {"logits": spoilt(toy.logits, [211, 250], torch.nan)}, "row 211"),
    "infinity": (lambda toy: {"logits": spoilt(toy.logits, [211, 250], -torch.inf)}, "row 211"),
    "nan feature": (
        lambda toy: {"graph": toy.graph.with_features(spoilt(toy.features, 9, torch.nan))},
        "row 9",
    ),
    "edge to node N": (lambda toy: {"graph": Graph([[0], [300]])}, "(?=.*300)(?=.*301)"),
    "short mask": (lambda toy: {"calibration": torch.ones(299, dtype=torch.bool)}, "299.*300"),
    "overlap": (lambda toy: {"train": torch.arange(67)}, "overlap in 7 nodes"),
    "no nodes": (lambda toy: {"calibration": []}, "no nodes"),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input_is_named(spec, toy, fault):
    changes, cause = BAD[fault]
    with pytest.raises(InputError, match=cause):
        fit(spec, toy, **changes(toy))


def test_bad_input_is_named_when_applied(spec, toy, tmp_path):
    fit(spec, toy).save(path := tmp_path / "model.safetensors")
    model, given = calkit.load(path), {"train": toy.train, "known": known_labels(toy)}
    with pytest.raises(InputError, match=r"(?=.*\b4\b)(?=.*\b5\b).*classes"):
        model.predict_proba(toy.graph, torch.randn(300, 5), **given)
    with pytest.raises(InputError, match="row 211"):
        model.predict_proba(toy.graph, spoilt(toy.logits, 211, torch.nan), **given)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"truncated|cut short"):
        calkit.load(path)


def test_fit_leaves_its_inputs_and_the_random_state_alone(spec, toy):
    toy.logits.requires_grad_()

    def state():
        arrays = {name: value for name, value in vars(toy).items() if name != "graph"}
        generators = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()[1]
        return copy.deepcopy((arrays, toy.graph.features, toy.graph.adjacency.indices, generators))

    before = state()
    calibrate(spec, toy)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert toy.logits.grad is None


def test_it_applies_to_a_grown_graph_with_unseen_degrees(spec, toy):
    hub = torch.stack([torch.arange(300, 900), torch.full((600,), 200)])
    edges = torch.cat([toy.edge_index, toy.edge_index + 300, hub], 1)
    grown, logits = Graph(edges, 900, toy.features.repeat(3, 1), undirected=True), toy.logits.repeat(3, 1)
    probs = fit(spec, toy).predict_proba(grown, logits, train=toy.train, known=known_labels(toy, 900))
    assert_are_probabilities(probs, (900, 4))
    labels, new = toy.labels.repeat(3), torch.arange(300, 900)
    assert nll(probs, labels, new) < 1.5 * nll(logits.softmax(1), labels, new)


def test_node_numbers_of_the_fitted_graph_are_never_used_on_another(spec, toy):
    """With its nodes renumbered, a graph gets the renumbered result, or a request for what is missing."""
    order = torch.randperm(300, generator=torch.Generator().manual_seed(1))
    new_of = order.argsort()
    other, logits = Graph(new_of[toy.edge_index], 300, toy.features[order]), toy.logits[order]
    model = fit(spec, toy)
    probs = model.predict_proba(other, logits, train=new_of[toy.train], known=known_labels(toy)[order])
    # Known nodes are left out: to hide their own labels, a method may fold them by number.
    expected = model.predict_proba(toy.graph, toy.logits)[toy.test]
    torch.testing.assert_close(probs[new_of[toy.test]], expected, atol=1e-4, rtol=0)
    if model.fitted.reads & {"train", "known"}:
        with (
            warnings.catch_warnings(),
            pytest.raises((InputError, CalibrationWarning), match=r"train=|known="),
        ):
            warnings.simplefilter("error")
            model.predict_proba(other, logits)
