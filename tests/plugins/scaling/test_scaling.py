"""TS, VS, ETS and SMS against independent solvers, the released code's scores, and their own promises."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import _TemperatureScaling
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

import calkit
from calkit.data import random_split

METHODS = ["ts", "vs", "ets", "sms"]
GRAPHS = ["cora", "citeseer", "pubmed", "photo", "computers", "cs"]


def sample(n=600, classes=4, sharpness=2.0, noise=0.0, seed=100):
    """Labels that follow a scale and a bias for each class; a share `noise` of them is random."""
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((n, classes))
    true = sharpness * np.linspace(0.8, 1.2, classes) * logits + np.linspace(0.5, -0.5, classes)
    labels = (true * (rng.random((n, 1)) >= noise) + rng.gumbel(size=true.shape)).argmax(1)
    return torch.tensor(logits).float(), torch.tensor(labels)


def fitted(spec, logits, labels, **arguments):
    return calkit.calibrator(spec).fit(None, logits, labels, calibration=np.arange(len(labels)), **arguments)


def scored(spec, logits, labels, key="nll"):
    return calkit.evaluate(labels, probs=fitted(spec, logits, labels).predict_proba(None, logits))[key]


def minimised(objective, *parameters):
    optimiser = torch.optim.LBFGS(parameters, max_iter=500, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := objective()).backward()
        return value

    optimiser.step(closure)


@given(st.sampled_from([2, 3, 170]), st.floats(1, 5), st.sampled_from([0.01, 1, 300]), st.integers(0, 99))
def test_ts_finds_scikit_learns_temperature(classes, sharpness, unit, seed):
    logits, labels = sample(500, classes, sharpness, seed=seed)
    expected = unit / _TemperatureScaling().fit(logits.double().numpy(), labels.numpy()).beta_
    assert fitted("ts", unit * logits, labels).temperature == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("spec", METHODS)
def test_a_shift_of_all_logits_and_a_masked_class_change_nothing(spec):
    logits, labels = sample()
    expected = fitted(spec, logits, labels).predict_proba(None, logits)
    torch.testing.assert_close(
        fitted(spec, logits + 500, labels).predict_proba(None, logits + 500), expected, atol=1e-3, rtol=0
    )
    masked = torch.nn.functional.pad(logits, (0, 1), value=-1e9)
    probs = fitted(spec, masked, labels).predict_proba(None, masked)
    torch.testing.assert_close(probs[:, :4], expected, atol=0.05, rtol=0)


def test_ts_expects_one_mistake_in_n_plus_two_when_it_has_seen_none():
    logits, labels = torch.tensor([[0.5, 0]] * 38), torch.zeros(38)
    with pytest.warns(calkit.CalibrationWarning, match="All 38"):
        assert fitted("ts", logits, labels).predict_proba(None, logits)[0, 1] == pytest.approx(1 / 40)
        assert fitted("ts", 100 * logits, labels).temperature == pytest.approx(1)


def test_ts_warns_of_shuffled_labels_but_not_of_a_weak_classifier():
    logits, labels = sample(classes=10, sharpness=0.7)
    assert (logits.argmax(1) == labels).float().mean() < 0.3
    with warnings.catch_warnings(action="error"):
        fitted("ts", logits, labels)
    with pytest.warns(calkit.CalibrationWarning, match="no better than chance"):
        fitted("ts", logits, labels.roll(1))


def test_vs_on_two_classes_without_a_ridge_is_logistic_regression():
    logits, labels = sample(classes=2)
    expected = LogisticRegression(C=np.inf, tol=1e-8).fit(logits.double(), labels).predict_proba(logits)
    probs = fitted("vs:penalty=0", logits, labels).predict_proba(None, logits)
    np.testing.assert_allclose(probs, expected, atol=1e-3)


def test_vs_finds_the_true_scales_and_biases_and_a_strong_ridge_makes_it_ts():
    logits, labels = sample(100_000)
    true = (2 * torch.linspace(0.8, 1.2, 4) * logits + torch.linspace(0.5, -0.5, 4)).softmax(1)
    torch.testing.assert_close(
        fitted("vs", logits, labels).predict_proba(None, logits), true, atol=0.03, rtol=0
    )
    assert scored("vs:penalty=1e12", logits, labels) == pytest.approx(scored("ts", logits, labels))


def test_the_released_vs_has_no_bias(toy):
    model = calkit.calibrator("vs", preset="paper/cora", max_epochs=20)
    model.fit(None, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    at_zero, at_one = model.predict(None, [[0, 0, 0, 0], [1, 1, 1, 1]]).logits
    assert not at_zero.any()
    assert at_one.std() > 0


@pytest.mark.parametrize(("sharpness", "noise"), [(1, 0), (4, 0.2), (0.4, 0.1), (30, 0.01)])
def test_ets_has_the_best_weights_on_the_simplex(sharpness, noise):
    logits, labels = sample(sharpness=sharpness, noise=noise)
    scaled = fitted("ts", logits, labels).predict_proba(None, logits)
    parts = np.stack([p[range(600), labels] for p in (scaled, logits.softmax(1), torch.full((600, 4), 0.25))])
    weights = np.full(3, 1 / 3)
    for _ in range(5000):  # expectation-maximisation
        weights *= (parts / (weights @ parts)).mean(1)
    best = -np.log(weights @ parts).mean()
    assert best - 1e-3 < scored("ets", logits, labels) < best + 1e-6


def test_sms_minimises_its_published_objective():
    logits, labels = sample()
    u = (fitted("ts", logits, labels).predict_proba(None, logits).double() * 600 / 601 + 1 / (4 * 601)).log()
    weight, bias = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 4), 4))

    def objective():
        diagonal = weight.diagonal().square().sum()
        ridge = 4 * bias.square().sum() + 4 * diagonal + 12 * (weight.square().sum() - diagonal)
        return cross_entropy(u + u @ weight.T + bias, labels) + ridge / 600

    minimised(objective, weight, bias)
    probs = fitted("sms", logits, labels).predict_proba(None, logits)
    torch.testing.assert_close(probs.double(), (u + u @ weight.T + bias).softmax(1), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("ets", [0.0444, 0.2216, 0.4247, 0.3093]), ("sms", [0.0367, 0.2447, 0.3277, 0.3909])],
)
def test_figures_from_probmetrics(spec, expected):
    """Version 1.3: ETSCalibrator(loss="ce") and SMSCalibrator()."""
    logits, labels = sample(sharpness=4, noise=0.2)
    probs = fitted(spec, logits, labels).predict_proba(None, logits)
    assert probs[0].tolist() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("unit", [0.01, 100])
def test_ts_minimises_another_loss_on_logits_of_any_size(unit):
    logits, labels = sample(3000)
    loss, grid = calkit.loss("focal:gamma=3"), np.linspace(0.3, 2, 171)
    best = min(grid, key=lambda temperature: loss(logits / temperature, labels))
    assert fitted("ts:loss=[focal:gamma=3]", unit * logits, labels).temperature == pytest.approx(
        unit * best, rel=0.06
    )


@pytest.mark.parametrize("spec", METHODS[1:])
@pytest.mark.slow
def test_the_others_follow_another_loss(spec):
    logits, labels = sample(3000)
    plain, focal = (fitted(spec + options, logits, labels) for options in ("", ":loss=[focal:gamma=3]"))
    assert plain.epochs == 0 < focal.epochs
    assert focal.predict(None, logits).confidence.mean() < plain.predict(None, logits).confidence.mean() - 0.1


@pytest.mark.parametrize("spec", METHODS)
def test_each_of_several_labels_is_calibrated_alone_and_saved(spec, tmp_path):
    generator = torch.Generator().manual_seed(100)
    logits = torch.randn(4000, 2, generator=generator)
    true = (logits * torch.tensor([0.5, 3])).sigmoid()
    labels = torch.bernoulli(true, generator=generator)
    labels[::3, 0] = -1
    fitted(spec, logits, labels, multilabel=True).save(tmp_path / "model.safetensors")
    model = calkit.load(tmp_path / "model.safetensors")
    assert (model.predict_proba(None, logits) - true).abs().mean() < 0.02
    if spec == "ts":
        assert model.temperature == pytest.approx([2, 1 / 3], rel=0.15)


def mean_test_nll(spec, graph, data_dir):
    path = data_dir.parent / "golden" / "logits.npz"
    if not path.exists():
        pytest.skip("needs the logits on which the released code was run")
    labels, scores = torch.tensor(np.load(data_dir / f"{graph}.npz")["labels"]).long(), []
    for run, logits in enumerate(np.load(path)[graph]):
        split = random_split(labels, run)
        model = calkit.calibrator(spec).fit(
            None, logits, labels, calibration=split.calibration, train=split.train
        )
        probs = model.predict_proba(None, logits)
        scores.append(calkit.evaluate(labels, probs=probs, nodes=split.test, metrics="nll")["nll"])
    return np.mean(scores)


@pytest.mark.slow
@pytest.mark.parametrize("graph", GRAPHS)
def test_on_real_logits_the_preset_matches_the_released_ts_and_defaults_are_safe(graph, data_dir, golden):
    released = golden("released_scores")[graph]["ts"]["nll"]
    assert mean_test_nll(f"ts:preset=paper/{graph}", graph, data_dir) == pytest.approx(released, rel=0.002)
    exact, *others = (mean_test_nll(spec, graph, data_dir) for spec in METHODS)
    assert max(others) < 1.02 * exact


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [*METHODS, "ts:loss=brier", "vs:preset=paper/cora,max_epochs=20"])
def test_cuda_tensors_give_the_same_probabilities(spec):
    logits, labels = sample()
    probs = fitted(spec, logits.cuda(), labels.cuda()).predict_proba(None, logits.cuda())
    assert probs.is_cuda
    torch.testing.assert_close(
        probs.cpu(), fitted(spec, logits, labels).predict_proba(None, logits), atol=2e-3, rtol=0
    )


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("spec", METHODS)
@given(
    st.sampled_from([1, 2, 9, 200]),
    st.integers(2, 6),
    st.sampled_from([0, 1e-6, 1, 1e3, 1e12]),
    st.integers(0, 99),
)
def test_any_calibration_set_gives_probabilities_no_worse_on_it(spec, n, classes, unit, seed):
    logits, labels = sample(n, classes, seed=seed)
    logits = unit * logits.round()
    probs = fitted(spec, logits, labels).predict_proba(None, logits)
    before, after = (
        calkit.evaluate(labels, **given)["nll"] for given in ({"logits": logits}, {"probs": probs})
    )
    # SMS gives up to 1 / (n + 1) of the mass to the uniform distribution.
    assert after <= before + (np.log1p(1 / n) if spec == "sms" else 0) + 1e-5
    assert probs.min() > 0


@pytest.mark.parametrize("spec", ["vs", "sms"])
@pytest.mark.parametrize("n", [100, 20_000])
def test_a_class_without_items_keeps_the_probability_that_ts_gives_it(spec, n):
    logits, labels = sample(n)
    rows = logits[labels != 3], labels[labels != 3]
    share, expected = (fitted(name, *rows).predict_proba(None, rows[0])[:, 3].mean() for name in (spec, "ts"))
    assert share.item() == pytest.approx(expected.item(), rel=0.1)
