import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize
from sklearn.metrics import brier_score_loss
from torch.nn import functional

import calkit
from calkit.task import Task

PAPER = "paper/maxent"
FORMS = ("mean", "variance", "mean_variance", "abstract")
SPECS = ("nll", "focal", "focal:gamma=0.5", "brier", "label_smoothing", *(f"maxent:form={f}" for f in FORMS))


def make(spec, multilabel=False):
    prior = {"prior": [0.5, 0.3, 0.2]} if spec.startswith("maxent") else {}
    return calkit.loss(spec, multilabel=multilabel, **prior)


def sample(multilabel=False, rows=12):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(rows, 3, generator=generator, dtype=torch.float64)
    return logits, torch.randint(
        2 if multilabel else 3, (rows, 3) if multilabel else (rows,), generator=generator
    )


@pytest.mark.parametrize("form", FORMS[:3])
def test_the_paper_preset_matches_the_released_code(golden, form):
    case = golden("maxent")
    loss = calkit.loss("maxent", prior=case["prior"], form=form, preset=PAPER)
    np.testing.assert_allclose(loss.multipliers.squeeze(1), case[form]["multipliers"], atol=2e-6)
    value = loss(torch.tensor(case["logits"]), torch.tensor(case["labels"]))
    assert value.item() == pytest.approx(case[form]["loss"], abs=1e-5)


def test_focal_matches_the_released_code(golden):
    case = golden("maxent")
    value = calkit.loss("focal")(torch.tensor(case["logits"]), torch.tensor(case["labels"]))
    assert value.item() == pytest.approx(case["focal"], abs=1e-6)


def test_the_released_multilabel_loss():
    logits, labels = sample(multilabel=True, rows=64)
    rates, p = torch.tensor([0.1, 0.5, 0.8], dtype=torch.float64), logits.sigmoid()
    positives = labels.sum(0).double()
    focal = -labels * (1 - p) ** 2 * p.log() - (1 - labels) * p**2 * (1 - p).log()
    terms = (
        positives.maximum(64 - positives) / positives * focal + (-1 - (1 - rates).log()) * (p - rates).abs()
    )
    loss = calkit.loss("maxent", prior=rates, multilabel=True, preset=PAPER)
    assert loss(logits, labels).item() == pytest.approx(terms.sum(1).mean().item())
    assert (loss.multipliers[:, 0] < 0).tolist() == [True, True, False]


def test_the_default_multilabel_loss_pulls_towards_the_positive_rate():
    logits, labels = sample(multilabel=True)
    rates = torch.tensor([0.02, 0.3, 0.8], dtype=torch.float64)
    penalty = ((-1 - rates.log()).clamp(min=0) * (logits.sigmoid() - rates).abs()).mean()
    expected = calkit.loss("focal", multilabel=True)(logits, labels) + penalty
    assert calkit.loss("maxent", prior=rates, multilabel=True)(logits, labels).item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("prior", [[0.8, 0.15, 0.05], [0.1, 0.1, 0.1, 0.1, 0.6]])
def test_equation_2(prior):
    k = np.arange(1, len(prior) + 1)
    mu = k @ prior
    multiplier = brentq(lambda value: k @ np.exp(-1 - value * k) - mu, -5, 5)
    logits, labels = torch.arange(4.0 * len(k)).sin().view(4, -1).double(), torch.tensor([0, 1, 2, 0])
    gap = (logits.softmax(1).numpy() @ k - mu).mean()
    focal = calkit.loss("focal")(logits, labels).item()
    printed, safe = (calkit.loss("maxent", prior=prior, form="abstract", preset=p) for p in (PAPER, None))
    assert printed(logits, labels).item() == pytest.approx(focal + multiplier * gap)
    assert safe(logits, labels).item() == pytest.approx(focal + multiplier * abs(gap))


def test_two_balanced_classes():
    assert calkit.loss("maxent", prior=[1, 1], preset=PAPER).multipliers[:, 0].tolist() == pytest.approx(
        [0.386, -0.712], abs=1e-3
    )
    assert calkit.loss("maxent", prior=[1, 1]).multipliers[:, 0].tolist() == pytest.approx(
        [0.386, 0], abs=1e-3
    )
    assert calkit.loss("maxent", prior=[1, 1], form="mean_variance").multipliers.max() < 10
    with pytest.raises(calkit.InputError, match="no solution"):
        calkit.loss("maxent", prior=[1, 1], form="mean_variance", preset=PAPER)


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_bounded_multipliers_minimise_the_dual(classes):
    k = np.arange(classes)
    found = calkit.loss("maxent", prior=[1] * classes, form="mean_variance").multipliers.numpy()
    for c in k:
        mean = (k.mean() + c) / 2
        f, target = np.array([k, (k - mean) ** 2]), [mean, (k.var() + (c - k.mean()) ** 2) / 8]
        best = minimize(
            lambda m, f, target: np.exp(-1 - m @ f).sum() + m @ target,
            [1, 1],
            args=(f, target),
            bounds=[(0, None)] * 2,
            tol=1e-14,
        )
        np.testing.assert_allclose(found[c], best.x, atol=1e-4)


@given(
    st.lists(st.integers(0, 10**6), min_size=2, max_size=60).filter(any),
    st.sampled_from(FORMS),
    st.booleans(),
)
def test_the_default_never_rewards_a_broken_constraint(counts, form, multilabel):
    prior = np.array(counts) / (max(counts) if multilabel else sum(counts))
    loss = calkit.loss("maxent", prior=prior, form=form, multilabel=multilabel)
    assert loss.multipliers.isfinite().all() and (loss.multipliers >= 0).all()
    logits = 3 * torch.arange(5.0 * len(counts)).sin().view(5, -1)
    labels = (logits.cos() > 0).long() if multilabel else torch.arange(5) % len(counts)
    assert loss(logits, labels) >= calkit.loss("focal", multilabel=multilabel)(logits, labels)


def test_the_controls_against_torch_and_sklearn():
    logits, labels = sample()
    assert make("focal:gamma=0")(logits, labels) == pytest.approx(functional.cross_entropy(logits, labels))
    smoothed = functional.cross_entropy(logits, labels, label_smoothing=0.1)
    assert make("label_smoothing")(logits, labels) == pytest.approx(smoothed)
    assert make("brier")(logits, labels) == pytest.approx(brier_score_loss(labels, logits.softmax(1)))
    logits, labels = sample(multilabel=True)
    binary = functional.binary_cross_entropy_with_logits
    assert make("focal:gamma=0", True)(logits, labels) == pytest.approx(binary(logits, labels.double()))
    assert make("label_smoothing", True)(logits, labels) == pytest.approx(
        binary(logits, 0.05 + 0.9 * labels.double())
    )
    assert make("brier", True)(logits, labels) == pytest.approx((logits.sigmoid() - labels).square().mean())


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("spec", SPECS)
class TestEveryLoss:
    def test_gradients(self, spec, multilabel):
        logits, labels = sample(multilabel, rows=4)
        loss = make(spec, multilabel)
        assert torch.autograd.gradcheck(lambda z: loss(z, labels), logits.requires_grad_())

    @pytest.mark.parametrize("missing", [-1, math.nan])
    def test_missing_labels_are_skipped(self, spec, multilabel, missing):
        logits, labels = sample(multilabel)
        loss, holed = make(spec, multilabel), labels.double()
        holed[8:] = missing
        value = loss(logits.requires_grad_(), holed)
        assert value.item() == pytest.approx(loss(logits[:8], labels[:8]).item())
        assert not torch.autograd.grad(value, logits)[0][8:].any()
        assert loss(logits[8:], holed[8:]) == 0

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_extreme_logits(self, spec, multilabel, dtype):
        logits, labels = sample(multilabel)
        logits = (1000 * logits).to(dtype).requires_grad_()
        value = make(spec, multilabel)(logits, labels)
        assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all()


def test_a_confident_mistake_keeps_its_gradient():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    value = calkit.loss("focal")(logits, torch.tensor([1]))
    assert value == 200 and torch.autograd.grad(value, logits)[0].tolist() == [[1, -1]]


def test_one_column_of_logits_and_of_labels():
    logits, labels = torch.tensor([0.5, -2.0, 1.0]), torch.tensor([1.0, 0.0, 0.0])
    expected = functional.binary_cross_entropy_with_logits(logits, labels)
    assert calkit.loss("focal", gamma=0)(logits[:, None], labels[:, None]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calkit.loss("maxent"), "prior"),
        (lambda: calkit.loss("maxent", prior=[0.5, -0.5, 1]), "frequencies"),
        (lambda: calkit.loss("maxent", prior=[2, 0.1], multilabel=True), "positive rate"),
        (lambda: calkit.loss("maxent", prior=[1, 1])(*sample()), "2 entries, but logits has 3"),
        (lambda: calkit.loss("focal", preset="paper/x"), "no preset"),
        (lambda: calkit.loss("focal", gamma=-1), "gamma"),
        (lambda: make("focal")(*sample(multilabel=True)), "multilabel=True"),
        (lambda: make("focal")(torch.zeros(2, 3), torch.tensor([0, 3])), "has 3"),
        (lambda: make("focal", True)(torch.zeros(1, 2), torch.tensor([[0.5, 1]])), "has 0.5"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(calkit.InputError, match=message):
        call()


@pytest.mark.parametrize("name", ["focal", "maxent", "brier", "label_smoothing"])
def test_a_loss_fits_a_calibrator(toy, name):
    model = calkit.calibrator(f"gets:loss={name}", max_epochs=5, preset="paper/cora")
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    loss = calkit.Registry().loss_for(name, Task(), toy.labels[toy.calibration], 4)
    reached = loss(model.predict(toy.graph, toy.logits).logits[toy.train], toy.labels[toy.train])
    assert model.history["stopping"].min() == pytest.approx(reached.item(), rel=1e-4)


@pytest.mark.parametrize(
    "spec", ["focal", "maxent:form=mean_variance", "maxent:form=abstract", "brier", "label_smoothing"]
)
def test_a_replayed_fit_follows_the_loss(toy, spec, monkeypatch):
    def history():
        model = calkit.calibrator("cagcn", loss=spec, max_epochs=8, patience=None)
        return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration).history["stopping"]

    assert make(spec).replayable
    replayed = history()
    monkeypatch.setattr(
        type(make(spec)), "replayable", property(lambda _: False, lambda *_: None), raising=False
    )
    torch.testing.assert_close(replayed, history())
