"""`isotonic` and `beta` against scikit-learn and netcal."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import calkit

BOTH = pytest.mark.parametrize("spec", ["isotonic", "beta"])
GRID = np.linspace(-8, 8, 201)


def sample(n=2000, seed=100):
    """Log-odds with ties, which are too high and too steep on one side; and labels."""
    rng = np.random.default_rng(seed)
    z = rng.normal(0, 2, n).round(2)
    return z, (rng.random(n) < expit(1.2 * log_expit(z) - 0.5 * log_expit(-z) - 1)).astype(int)


def calibrated(spec, z, labels, at=GRID, **arguments):
    model = calkit.calibrator(spec).fit(None, z, labels, calibration=np.ones(len(z), bool), **arguments)
    return model.predict_proba(None, at)[:, -1].numpy()


@given(st.sampled_from([300, 2000]), st.integers(0, 99), st.booleans())
def test_isotonic_is_scikit_learns_but_for_one_items_worth_of_smoothing(n, seed, is_weighted):
    z, labels = sample(n, seed)
    weights = np.random.default_rng(seed).uniform(0.5, 3, n) if is_weighted else None
    expected = IsotonicRegression(out_of_bounds="clip").fit(z, labels, weights).predict(GRID)
    np.testing.assert_allclose(calibrated("isotonic", z, labels, weights=weights), expected, atol=1 / n)


@pytest.mark.parametrize(("spec", "tolerance"), [("beta:penalty=0", 2e-3), ("beta", 5e-3)])
def test_beta_is_logistic_regression_on_two_logarithms(spec, tolerance):
    def features(z):
        return np.stack([log_expit(z), log_expit(-z)], 1)

    z, labels = sample()
    weights = np.random.default_rng(0).uniform(0.5, 3, len(z))
    expected = LogisticRegression(alpha=0, tol=1e-9).fit(features(z), labels, weights)
    found = calibrated(spec, z, labels, weights=weights)
    np.testing.assert_allclose(found, expected.predict_proba(features(GRID))[:, 1], atol=tolerance)


@pytest.mark.slow
@BOTH
def test_they_match_netcal(spec):
    module = pytest.importorskip("netcal.binning" if spec == "isotonic" else "netcal.scaling")
    theirs = module.IsotonicRegression() if spec == "isotonic" else module.BetaCalibration()
    z, labels = sample()
    theirs.fit(expit(z), labels)
    np.testing.assert_allclose(calibrated(spec, z, labels, z), theirs.transform(expit(z)), atol=5e-3)


def test_vector_scaling_is_platt_scaling_with_two_classes():
    z, labels = sample()
    expected = LogisticRegression(alpha=0, tol=1e-9).fit(z[:, None], labels).predict_proba(GRID[:, None])
    np.testing.assert_allclose(calibrated("vs:penalty=0", z, labels), expected[:, 1], atol=2e-3)


@BOTH
def test_a_weight_of_two_is_a_repeated_row(spec):
    z, labels = sample(500)
    weights = np.random.default_rng(0).integers(0, 4, 500)
    repeated = calibrated(spec, z.repeat(weights), labels.repeat(weights))
    np.testing.assert_allclose(calibrated(spec, z, labels, weights=weights), repeated, atol=1e-3)


@BOTH
@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.parametrize("truth", [lambda z: z > 0, lambda z: abs(z) > 2, lambda z: z < 0, lambda z: z > 99])
def test_the_map_never_falls_and_never_reaches_zero(spec, truth):
    z, _ = sample(300)
    found = calibrated(spec, z, truth(z))
    assert (np.diff(found) > -1e-6).all()
    assert found.min() > 0


def test_isotonic_merges_steps_beyond_those_that_it_can_save(monkeypatch):
    monkeypatch.setattr("calkit_plugins.scaling.isotonic.STEPS", 4)
    z, labels = sample()
    found = calibrated("isotonic", z, labels, z)
    assert len(np.unique(found.round(2))) <= 8
    assert found.mean() == pytest.approx(labels.mean(), abs=1e-3)


@BOTH
def test_many_classes_come_near_the_true_probabilities(spec):
    generator = torch.Generator().manual_seed(100)
    logits = 2 * torch.randn(6000, 10, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    model = calkit.calibrator(spec).fit(None, 3 * logits, labels, calibration=range(1000))
    found = model.predict(None, 3 * logits).logits
    ours, best = (calkit.evaluate(labels, logits=z, nodes=range(1000, 6000)) for z in (found, logits))
    assert ours["nll"] < 1.02 * best["nll"]
    assert ours["accuracy"] > best["accuracy"] - 0.01
