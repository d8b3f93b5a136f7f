"""Every score against an independent implementation, or against a simulation of its definition."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

import calkit


def sample(n=2000, classes=5, scale=2.0):
    """Under-confident below a confidence of 0.6 and over-confident above it."""
    rng = np.random.default_rng(100)
    logits = scale * rng.standard_normal((n, classes))
    probs = torch.tensor(logits).softmax(1).numpy()
    sharpness = np.where(probs.max(1, keepdims=True) < 0.6, 3, 0.6)
    return logits, probs, (sharpness * logits + rng.gumbel(size=logits.shape)).argmax(1)


def graph_with_degrees(degree):
    """Node i gets edges from the `degree[i]` nodes after it."""
    edges = [((i + step) % len(degree), i) for i, d in enumerate(degree) for step in range(1, d + 1)]
    return calkit.Graph(np.array(edges).T, num_nodes=len(degree))


def gaps(residual, bins):
    return np.abs(np.bincount(bins, residual)) / len(residual)


@pytest.mark.parametrize("given", ["probs", "logits"])
@pytest.mark.parametrize(("n", "classes"), [(500, 3), (2000, 170), (30_000, 5)])
def test_scores_match_scikit_learn_and_torchmetrics(given, n, classes):
    logits, probs, labels = sample(n, classes)
    scores = calkit.evaluate(labels, **{given: probs if given == "probs" else logits})
    tensors = torch.tensor(probs), torch.tensor(labels), classes
    expected = {
        "accuracy": sk.accuracy_score(labels, probs.argmax(1)),
        "nll": sk.log_loss(labels, probs, labels=range(classes)),
        "brier": sk.brier_score_loss(labels, probs, labels=range(classes)),
        "auroc": sk.roc_auc_score(labels == probs.argmax(1), probs.max(1)),
        "ece_width": multiclass_calibration_error(*tensors).item(),
        "mce": multiclass_calibration_error(*tensors, norm="max").item(),
        "ece_classwise": np.mean(
            [gaps(p - (labels == k), (p * 15).astype(int)).sum() for k, p in enumerate(probs.T)]
        ),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=3e-6)


def test_scores_match_figures_from_other_libraries():
    _, probs, labels = sample()
    scores = calkit.evaluate(labels, probs=probs)
    assert scores["ece"] == pytest.approx(0.185758077453)  # netcal 1.4: ECE(10, equal_intervals=False)
    assert scores["ece_classwise"] == pytest.approx(0.057834466843)  # MAPIE 1.6: classwise, num_bins=16
    assert scores["ece_smooth"] == pytest.approx(0.131119, abs=5e-4)  # relplot 1.0: smECE, to within 0.001


def test_smooth_ece_is_the_fixed_point_of_its_definition():
    _, probs, labels = sample(400)
    width = calkit.evaluate(labels, probs=probs)["ece_smooth"]
    confidence, grid = probs.max(1), (np.arange(1000)[:, None] + 0.5) / 1000
    kernel = sum(np.exp(-0.5 * ((grid - c) / width) ** 2) for c in (confidence, -confidence, 2 - confidence))
    smoothed = kernel @ (confidence - (probs.argmax(1) == labels)) / (400 * width * math.sqrt(2 * math.pi))
    assert np.abs(smoothed).mean() == pytest.approx(width, abs=1e-4)


def test_distinct_degrees_give_the_bins_of_the_gets_code():
    _, probs, labels = sample(95)
    degree = np.random.default_rng(101).permutation(95)
    scores = calkit.evaluate(labels, probs=probs, graph=graph_with_degrees(degree))
    expected = gaps((probs.argmax(1) == labels) - probs.max(1), degree // 10)
    assert scores["ece_degree"] == pytest.approx(expected.sum())
    assert scores["var_ece"] == pytest.approx(expected.var())


def test_tied_degrees_give_the_mean_over_all_orders_of_ties():
    _, probs, labels = sample()
    rng = np.random.default_rng(101)
    degree = rng.geometric(0.4, 2000)
    residual = (probs.argmax(1) == labels) - probs.max(1)
    orders = (np.argsort(degree + rng.random(2000)) for _ in range(1000))
    drawn = np.array([gaps(residual[order], np.arange(2000) // 200) for order in orders])
    scores = calkit.evaluate(labels, probs=probs, graph=graph_with_degrees(degree))
    assert scores["ece_degree"] == pytest.approx(drawn.sum(1).mean(), rel=0.01)
    assert scores["var_ece"] == pytest.approx(drawn.var(1).mean(), rel=0.06)


@pytest.mark.parametrize(("n", "scale"), [(100, 2), (2000, 1), (2000, 4), (500, 30)])
def test_floors_match_a_simulated_calibrated_model(n, scale):
    _, probs, labels = sample(n, scale=scale)
    rng = np.random.default_rng(101)
    confidence, degree = probs.max(1), rng.geometric(0.4, n)
    scores = calkit.evaluate(labels, probs=probs, graph=graph_with_degrees(degree))
    by_mass, by_width = confidence.argsort().argsort() * 10 // n, np.minimum(confidence * 15, 14).astype(int)
    drawn = []
    for _ in range(600):
        residual = (rng.random(n) < confidence) - confidence
        by_degree = gaps(residual[np.argsort(degree + rng.random(n))], np.arange(n) * 10 // n)
        drawn.append([gaps(residual, by_mass).sum(), gaps(residual, by_width).sum(), by_degree.sum()])
    floors = [scores[key] for key in ("ece_floor", "ece_width_floor", "ece_degree_floor")]
    assert floors == pytest.approx(np.mean(drawn, 0), rel=0.05)


def test_the_floor_of_a_constant_confidence_is_that_of_one_bin():
    scores = calkit.evaluate(np.arange(10_000) % 4 == 0, probs=np.tile([0.75, 0.25], (10_000, 1)))
    assert scores["ece"] == pytest.approx(0, abs=1e-12)
    assert scores["ece_floor"] == pytest.approx(math.sqrt(2 * 0.75 * 0.25 / (math.pi * 10_000)), rel=0.02)


@pytest.mark.parametrize("given", ["probs", "logits"])
def test_multilabel_scores_skip_missing_labels(given):
    rng = np.random.default_rng(100)
    logits = (2 * rng.standard_normal((600, 4)) - 1).round(1) + 0.01
    probs = 1 / (1 + np.exp(-logits))
    labels = np.where(rng.random((600, 4)) < [0, 0.3, 0.6, 1], -1, rng.random((600, 4)) < probs**2)
    scores = calkit.evaluate(labels, **{given: probs if given == "probs" else logits}, multilabel=True)
    columns = [(y[y >= 0], p[y >= 0]) for y, p in zip(labels.T[:3], probs.T[:3], strict=True)]
    known = labels[labels >= 0], probs[labels >= 0]
    expected = {
        "map": np.mean([sk.average_precision_score(*column) for column in columns]),
        "auroc": np.mean([sk.roc_auc_score(*column) for column in columns]),
        "ece_width": np.mean(
            [binary_calibration_error(torch.tensor(p), torch.tensor(y)) for y, p in columns]
        ),
        "nll": sk.log_loss(*known),
        "brier": sk.brier_score_loss(*known),
        "accuracy": sk.accuracy_score(known[0], known[1] > 0.5),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_predicting_a_rare_label_at_its_rate_is_calibrated():
    labels = (np.arange(1000) % 10 == 0)[:, None]
    at_rate, hedged = (
        calkit.evaluate(labels, probs=np.full((1000, 1), p), multilabel=True) for p in (0.1, 0.4)
    )
    assert (at_rate["ece"], hedged["ece"]) == pytest.approx((0, 0.3))
