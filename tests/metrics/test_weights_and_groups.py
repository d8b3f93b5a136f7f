"""P(positive), sample weights and groups, against scikit-learn, repeated rows and simulation."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sk

import calkit
from calkit.metrics import SCORES

WITHOUT_FLOORS = [key for key in SCORES if not key.endswith("_floor")]
TASKS = st.sampled_from([(2, False), (4, False), (3, True)])


def drawn(n, task, seed):
    """Arguments of `evaluate`, with ties among the logits; and a degree for each row."""
    (classes, multilabel), rng = task, np.random.default_rng(seed)
    labels = rng.integers(-1, 2, (n, classes)) if multilabel else rng.integers(0, classes, n)
    labels[0] = 1
    return labels, rng.normal(0, 2, (n, classes)).round(int(rng.integers(3))) - 0.001, rng.integers(0, 4, n)


def scored(labels, logits, degree, **arguments):
    # Three more nodes, which are not scored, give each node its in-degree.
    n = len(degree)
    edges = np.array([(n + k, node) for node, count in enumerate(degree) for k in range(count)]).reshape(
        -1, 2
    )
    longer = {key: np.concatenate([value, value[[0, 0, 0]]]) for key, value in arguments.items()}
    labels, logits = (np.concatenate([table, table[[0, 0, 0]]]) for table in (labels, logits))
    graph = calkit.Graph(edges.T, n + 3)
    return calkit.evaluate(
        labels, logits=logits, graph=graph, nodes=np.arange(n + 3) < n, multilabel=labels.ndim == 2, **longer
    )


@given(st.integers(1, 60), TASKS, st.integers(0, 999))
def test_whole_weights_equal_repeated_rows(n, task, seed):
    data = drawn(n, task, seed)
    weights = np.random.default_rng(seed).integers(0, 4, n)
    weights[0] = 1
    ours, repeated = scored(*data, weights=weights), scored(*(part.repeat(weights, 0) for part in data))
    assert ours.keys() == repeated.keys()
    for key in ours.keys() & WITHOUT_FLOORS:
        assert ours[key] == pytest.approx(repeated[key], abs=1e-6), key


@given(st.integers(1, 60), TASKS, st.integers(0, 999), st.sampled_from([1e-200, 0.37, 2, 1e200]))
def test_the_scale_of_the_weights_changes_nothing(n, task, seed, scale):
    data, weights = drawn(n, task, seed), np.random.default_rng(seed).lognormal(0, 2, n)
    assert scored(*data, weights=scale * weights) == pytest.approx(scored(*data, weights=weights), abs=1e-6)
    assert scored(*data, weights=np.full(n, scale)) == pytest.approx(scored(*data), abs=1e-6)


@given(st.integers(2, 60), TASKS, st.integers(0, 999))
def test_weights_of_any_range_give_finite_scores(n, task, seed):
    weights = 10.0 ** np.random.default_rng(seed).choice([-300, -20, 0, 20], n)
    scores = scored(*drawn(n, task, seed), weights=weights)
    assert all(0 <= value <= 1 + 1e-6 for key, value in scores.items() if key not in ("nll", "brier"))


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_two_classes_match_scikit_learn(seed, is_weighted, multilabel):
    rng = np.random.default_rng(seed)
    z = rng.normal(-2, 2, 300).round(1) + 0.01
    p, y, weights = expit(z), rng.random(300) < expit(z / 2), rng.random(300) if is_weighted else None
    expected = {
        "roc_auc": sk.roc_auc_score(y, p, sample_weight=weights),
        "average_precision": sk.average_precision_score(y, p, sample_weight=weights),
        "nll": sk.log_loss(y, p, sample_weight=weights),
        "accuracy": sk.accuracy_score(y, p > 0.5, sample_weight=weights),
        "brier": sk.brier_score_loss(y, p, sample_weight=weights) * (1 if multilabel else 2),
    }
    for values in ({"probs": p}, {"logits": z}):
        scores = calkit.evaluate(y, **values, weights=weights, multilabel=multilabel, metrics=expected)
        assert scores == pytest.approx(expected)


def test_errors_in_small_probabilities_do_not_cancel():
    """Half get 0.4% and are 1.6% positive, and half the other way round."""
    labels = np.concatenate([np.arange(1000) < 16, np.arange(1000) < 4])
    scores = calkit.evaluate(labels, probs=np.repeat([0.004, 0.016], 1000))
    assert (scores["ece_width"], scores["ece_positive"]) == pytest.approx((0, 0.012))


@pytest.mark.parametrize("design", ["none", "at random", "by label", "by probability"])
def test_the_floor_is_what_a_calibrated_model_scores_under_any_sampling(design):
    rng, found = np.random.default_rng(100), []
    p = expit(rng.normal(-5.5, 1.5, 20_000))
    for _ in range(150):
        y = rng.random(len(p)) < p
        chances = {"none": 1 + 0 * p, "at random": rng.choice([0.1, 1], len(p))}
        chance = (chances | {"by label": np.where(y, 1, 0.1), "by probability": (20 * p).clip(0.1, 1)})[
            design
        ]
        kept = rng.random(len(p)) < chance
        keys = ["ece_positive", "ece_positive_floor"]
        found.append(
            [*calkit.evaluate(y[kept], probs=p[kept], weights=1 / chance[kept], metrics=keys).values()]
        )
    error, floor = np.mean(found, 0)
    assert floor == pytest.approx(error, rel=0.15)


def test_a_row_of_weight_zero_needs_no_label():
    expected = calkit.evaluate([0, 1], probs=[0.2, 0.7])
    assert calkit.evaluate([0, -1, 1], probs=[0.2, 0.5, 0.7], weights=[1, 0, 1]) == pytest.approx(expected)


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical])
@pytest.mark.parametrize("names", [["west", "east", "north"], [7, -1, 10**12]])
def test_a_group_is_scored_as_its_rows_alone(toy, form, names):
    member, weights = np.arange(300) % 3, np.random.default_rng(0).random(300)
    shared = {"logits": toy.logits, "graph": toy.graph, "weights": weights}
    scores = calkit.evaluate(toy.labels, nodes=toy.test, groups=form([names[i] for i in member]), **shared)
    json.dumps(scores)
    groups = scores.pop("groups")
    assert scores == calkit.evaluate(toy.labels, nodes=toy.test, **shared)
    assert list(groups) == sorted(names)
    for index, name in enumerate(names):
        nodes = np.intersect1d(np.arange(300)[toy.test], np.flatnonzero(member == index))
        assert groups[name] == pytest.approx(calkit.evaluate(toy.labels, nodes=nodes, **shared))


def test_rows_without_a_group_are_one_group_and_unscored_groups_are_left_out():
    arguments = {"probs": [0.1, 0.2, 0.9, 0.3], "nodes": [0, 1, 2], "metrics": "accuracy"}
    for groups in (["a", None, np.nan, "b"], pd.Series(["a", pd.NA, pd.NA, "b"], dtype="string")):
        found = calkit.evaluate([0, 1, 1, 0], groups=groups, **arguments)["groups"]
        assert found == {"a": {"accuracy": 1}, "(missing)": {"accuracy": 0.5}}
    assert list(calkit.evaluate([0, 1, 1, 0], groups=torch.tensor([5, 3, 3, 1]), **arguments)["groups"]) == [
        3,
        5,
    ]


@pytest.mark.parametrize(("groups", "message"), [(["a"], r"\[2\] is needed"), (["a", 1], "all strings or")])
def test_bad_groups_are_named(groups, message):
    with pytest.raises(calkit.InputError, match=message):
        calkit.evaluate([0, 1], probs=[0.1, 0.2], groups=groups)


def test_pandas_arguments_are_joined_by_index():
    rng = np.random.default_rng(0)
    columns = {"probs": rng.random(50), "labels": rng.integers(0, 2, 50), "weights": rng.random(50)}
    columns |= {"groups": rng.integers(0, 3, 50), "nodes": rng.random(50) < 0.8}
    frame = pd.DataFrame(columns, index=[f"user{i}" for i in range(50)])
    shuffled = {key: frame[key].sample(frac=1, random_state=i) for i, key in enumerate(columns)}
    assert calkit.evaluate(**shuffled | {"probs": frame["probs"]}) == calkit.evaluate(**columns)
