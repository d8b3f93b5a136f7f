"""Sample weights, and another class balance where a calibrator is applied."""

import pytest
import torch
from generated import communities, fit, nll
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import calkit

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
WITHOUT_GRAPH = [
    e.name for e in calkit.Registry().entries("calibrator") if not calkit.calibrator(e.name).needs_graph
]


@pytest.mark.parametrize("name", WITHOUT_GRAPH)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000), classes=st.sampled_from([2, 3]))
def test_a_weight_of_two_is_a_repeated_row(name, seed, classes):
    data = communities(seed, 200, [1 / classes] * classes)
    weights = torch.randint(4, (200,), generator=torch.Generator().manual_seed(seed)) * (1 + data.labels)
    rows, logits = torch.arange(200).repeat_interleave(weights), 2 * data.logits
    weighted = calkit.calibrator(name).fit(None, logits, data.labels, calibration=range(200), weights=weights)
    repeated = calkit.calibrator(name).fit(
        None, logits[rows], data.labels[rows], calibration=range(len(rows))
    )
    for prior in (None, "estimate"):
        probs = [model.predict_proba(None, logits, prior=prior) for model in (weighted, repeated)]
        torch.testing.assert_close(*probs, rtol=0, atol=2e-3)


def test_every_calibrator_leaves_out_weight_zero_and_heeds_the_rest(spec, toy):
    def probs(**nodes):
        model = calkit.calibrator(spec).fit(toy.graph, toy.logits, toy.labels, train=toy.train, **nodes)
        return model.predict_proba(toy.graph, toy.logits)

    plain = probs(calibration=toy.calibration)
    weights = (torch.arange(300) < 160).float()
    torch.testing.assert_close(probs(calibration=range(60, 200), weights=weights), plain, rtol=0, atol=1e-3)
    mistakes = 1 + 3 * (toy.logits.argmax(1) != toy.labels)
    assert (probs(calibration=toy.calibration, weights=mistakes) - plain).abs().max() > 0.01


@pytest.mark.parametrize(
    "name", ["nll", "brier", "focal", "label_smoothing", "maxent:prior=[0.4,0.3,0.2,0.1]"]
)
def test_a_loss_counts_a_weight_as_repeats(name, toy):
    weights, loss = torch.arange(300) % 3, calkit.loss(name)
    rows = torch.arange(300).repeat_interleave(weights)
    torch.testing.assert_close(
        loss(toy.logits, toy.labels, weights.float()), loss(toy.logits[rows], toy.labels[rows])
    )


def test_weights_that_sum_to_one_do_not_pass_for_one_row(toy):
    models = [
        calkit.calibrator("vs").fit(
            None, toy.logits, toy.labels, calibration=toy.calibration, weights=weights
        )
        for weights in (None, torch.full((300,), 1 / 300))
    ]
    torch.testing.assert_close(
        *(model.predict_proba(None, toy.logits) for model in models), rtol=0, atol=1e-4
    )


def test_weights_are_never_ignored(toy):
    class Deaf(calkit.Calibrator):
        def build(self, shapes):
            return torch.nn.Identity()

        def solve(self, module, problem):
            pass

    with pytest.raises(calkit.InputError, match=r"problem\.weights"):
        Deaf().fit(None, toy.logits, toy.labels, calibration=toy.calibration, weights=torch.rand(300))


@pytest.mark.parametrize(
    ("weight", "message"), [(-1, "Node 70"), (torch.nan, "Node 70"), (torch.inf, "Node 70")]
)
def test_a_bad_weight_is_named_but_only_where_it_counts(toy, weight, message):
    weights = torch.ones(300).index_fill(0, torch.tensor([0, 70]), weight)
    with pytest.raises(calkit.InputError, match=message):
        calkit.calibrator("ts").fit(
            None, toy.logits, toy.labels, calibration=toy.calibration, weights=weights
        )


def test_a_prior_is_bayes_rule_and_survives_saving(toy, tmp_path):
    model = calkit.calibrator("vs").fit(None, toy.logits, toy.labels, calibration=toy.calibration)
    model.save(tmp_path / "model")
    prior = torch.tensor([0.7, 0.1, 0.1, 0.1])
    odds = model.predict_proba(None, toy.logits) * prior / toy.labels[toy.calibration].bincount()
    moved = calkit.load(tmp_path / "model").predict_proba(None, toy.logits, prior=prior)
    torch.testing.assert_close(moved, odds / odds.sum(1, keepdim=True))


def test_confidence_moves_with_the_prior():
    data = communities(0, 600, (0.5, 0.5))
    results = [
        fit(spec, data).predict(data.graph, data.logits, prior=0.05)
        for spec in ("evidence", "evidence:rerank=false")
    ]
    for result in results:
        torch.testing.assert_close(
            result.confidence, results[0].probs.gather(1, result.answers[:, None])[:, 0]
        )


def test_the_estimate_is_the_likeliest_share():
    data, rare = communities(0, 4000, (0.5, 0.5)), communities(1, 4000, (0.95, 0.05))
    model, logits = fit("ts", data), rare.logits - torch.tensor([0.95, 0.05]).log()
    fitted = data.labels[data.nodes["calibration"]].bincount() / len(data.nodes["calibration"])
    ratios = (model.predict_proba(None, logits) / fitted).double()
    best = minimize_scalar(lambda p: -ratios[:, 0].lerp(ratios[:, 1], p).log().sum().item(), bounds=(0, 1)).x
    assert model.predict(None, logits, prior="estimate").prior[1].item() == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("spec", ["ts", "vs", "evidence"])
def test_the_estimate_recovers_most_of_a_tenfold_change(spec):
    data, rare = communities(0, 6000, (0.6, 0.4)), communities(1, 6000, (0.96, 0.04))
    model = fit(spec, data, graph=data.graph if spec == "evidence" else None)
    logits = rare.logits + torch.tensor([0.6 / 0.96, 0.4 / 0.04]).log()
    plain, told, estimated = (
        nll(rare, model.predict_proba(rare.graph, logits, known=rare.known, prior=prior))
        for prior in (None, [0.96, 0.04], "estimate")
    )
    assert told < plain and plain - estimated > 0.8 * (plain - told)


def test_each_label_has_its_own_prior(toy):
    labels = torch.eye(4)[toy.labels]
    model = calkit.calibrator("vs").fit(None, toy.logits, labels, calibration=range(300), multilabel=True)
    rates = labels.mean(0).index_fill(0, torch.tensor(2), 0.01)
    plain, moved = (model.predict_proba(None, toy.logits, prior=prior) for prior in (None, rates))
    torch.testing.assert_close(moved[:, [0, 1, 3]], plain[:, [0, 1, 3]])
    assert moved[:, 2].mean() < plain[:, 2].mean() / 5


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ([0.5, 0.5], "2 shares"),
        ([0.5] * 4, "sum to 2"),
        ([-0.5, 0.5, 0.5, 0.5], "from 0 to 1"),
        ("guess", "'estimate'"),
    ],
)
def test_a_bad_prior_is_named(toy, prior, message):
    model = calkit.calibrator("ts").fit(None, toy.logits, toy.labels, calibration=toy.calibration)
    with pytest.raises(calkit.InputError, match=message):
        model.predict_proba(None, toy.logits, prior=prior)
