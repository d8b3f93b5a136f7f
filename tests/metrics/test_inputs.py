"""Inputs that break other libraries' scores, and properties that hold for any input."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit.metrics import SCORES


def test_a_confidence_of_one_is_in_the_last_bin():
    scores = calkit.evaluate([0, 1], probs=[[0.95, 0.05, 0], [1, 0, 0]])
    assert scores["ece_width"] == pytest.approx(0.475)
    assert math.isfinite(scores["nll"])


def test_the_caller_says_whether_values_are_logits():
    values = [[0.9, 0.1, 0.2], [0.8, 0.3, 0.1]]
    assert calkit.evaluate([0, 0], logits=values)["ece_width"] == pytest.approx(0.5053, abs=1e-4)
    with pytest.raises(calkit.InputError, match=r"sums to 1\.2"):
        calkit.evaluate([0, 0], probs=values)
    with pytest.warns(calkit.CalibrationWarning, match="probs="):
        calkit.evaluate([0, 0], logits=[[0.9, 0.1], [0.8, 0.2]])


def test_huge_logits_stay_in_log_space():
    scores = calkit.evaluate([0, 0, 0, 1], logits=torch.tensor([[200.0, 0]] * 4))
    assert (scores["nll"], scores["brier"], scores["ece"]) == pytest.approx((50, 0.5, 0.25))


def test_float32_confidences_near_one_keep_their_order():
    assert calkit.evaluate([0, 1], logits=torch.tensor([[25.0, 0], [20.0, 0]]))["auroc"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_narrow_floats_score_like_float64(dtype, kind):
    generator = torch.Generator().manual_seed(100)
    logits = 3 * torch.randn(120_000, 4, generator=generator)
    labels = torch.multinomial((logits / 2).softmax(1), 1, generator=generator)
    table = (logits if kind == "logits" else logits.softmax(1)).to(dtype)
    wide = table.double() if kind == "logits" else logits.double().softmax(1)
    keys = [key for key in SCORES if key != "mce" or kind == "logits"]
    expected = calkit.evaluate(labels, **{kind: wide}, metrics=keys)
    tolerance = 1e-5 if kind == "logits" or dtype == torch.float32 else 5e-3
    assert calkit.evaluate(labels, **{kind: table}, metrics=keys) == pytest.approx(expected, abs=tolerance)


def test_labels_may_be_a_float_column_with_gaps_outside_the_nodes(toy):
    labels = toy.labels.double()[:, None]
    labels[3], labels[4] = -1, math.nan
    expected = calkit.evaluate(toy.labels[toy.test], logits=toy.logits[toy.test])
    assert calkit.evaluate(labels, logits=toy.logits, nodes=toy.test) == expected
    with pytest.raises(calkit.InputError, match="Node 3 has no label"):
        calkit.evaluate(labels, logits=toy.logits)


def test_one_column_is_two_classes():
    expected = calkit.evaluate([1, 0, 0], logits=[[0, 2.0], [0, -1], [0, 0.5]])
    assert calkit.evaluate([1, 0, 0], logits=[[2.0], [-1], [0.5]]) == expected


def test_a_tie_for_the_top_goes_to_the_first_class():
    assert calkit.evaluate([0, 1, 2, 1], logits=[[3, 3, 3]] * 3 + [[-9, 4, 4]])["accuracy"] == 0.5


def test_undefined_scores_are_left_out():
    absent = set(SCORES) - set(calkit.evaluate([0], probs=[[1.0, 0.0]]))
    of_ranks = {"auroc", "map", "roc_auc", "average_precision"}
    assert absent == of_ranks | {"ece_degree", "ece_degree_floor", "var_ece"}
    assert not {"roc_auc", "ece_positive"} & set(calkit.evaluate([0, 1], logits=np.eye(3)[:2] * 2))
    assert "map" not in calkit.evaluate([[0, -1]], logits=[[1.0, 0.0]], multilabel=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["brrier"]}, "Did you mean 'brier'"),
        ({"graph": [[0], [1]]}, "must be a calkit.Graph"),
        ({"logits": np.ones((299, 4)), "labels": np.ones(299)}, "300 nodes.*299 rows"),
        ({"logits": np.full((300, 4), np.nan)}, "first in row 0"),
        ({"probs": np.ones((300, 1))}, "exactly one"),
        ({"labels": np.full((300, 4), -1), "multilabel": True}, "nothing to score"),
    ],
)
def test_bad_input_is_named(toy, changes, message):
    with pytest.raises(calkit.InputError, match=message):
        calkit.evaluate(**{"labels": toy.labels, "logits": toy.logits, "graph": toy.graph} | changes)


def test_a_subset_has_the_same_values_and_nothing_is_touched(toy):
    before = toy.logits.clone(), torch.get_rng_state(), np.random.get_state()[1].copy()
    scores = calkit.evaluate(toy.labels, logits=toy.logits, graph=toy.graph)
    for key, value in scores.items():
        assert calkit.evaluate(toy.labels, logits=toy.logits, graph=toy.graph, metrics=key) == {key: value}
    assert all(map(np.array_equal, before, (toy.logits, torch.get_rng_state(), np.random.get_state()[1])))


@given(
    st.integers(1, 80),
    st.integers(2, 5),
    st.sampled_from([0, 0.5, 3, 500]),
    st.booleans(),
    st.integers(0, 99),
)
def test_scores_are_valid_and_ignore_the_order_of_rows(n, classes, scale, multilabel, seed):
    rng = np.random.default_rng(seed)
    logits = scale * rng.integers(-2, 1, (n, classes))
    labels = rng.integers(0, 2, (n, classes)) if multilabel else rng.integers(0, classes, n)
    edges, order = rng.integers(0, n, (2, n)), rng.permutation(n)
    scores = calkit.evaluate(labels, logits=logits, graph=calkit.Graph(edges, n), multilabel=multilabel)
    json.dumps(scores, allow_nan=False)
    assert all(0 <= value <= 1 + 1e-9 for key, value in scores.items() if key not in ("nll", "brier"))
    renumbered = calkit.Graph(order.argsort()[edges], n)
    shuffled = calkit.evaluate(labels[order], logits=logits[order], graph=renumbered, multilabel=multilabel)
    assert shuffled == pytest.approx(scores, abs=1e-6)


@pytest.mark.gpu
def test_cuda_tensors_give_the_same_scores(toy):
    expected = calkit.evaluate(toy.labels, logits=toy.logits, nodes=toy.test, graph=toy.graph)
    on_gpu = {"logits": toy.logits.cuda(), "nodes": toy.test.cuda(), "graph": toy.graph.to("cuda")}
    assert calkit.evaluate(toy.labels.cuda(), **on_gpu) == pytest.approx(expected)
