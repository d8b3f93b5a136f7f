"""`abstain` and `flag`: their tests against exact sums, and their promises against a known truth."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit_plugins.rules import risk

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")


def drawn(seed, n, shift=0.0):
    """Log-odds that are twice too sure, and their true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    truth = (3 * torch.randn(n, generator=generator) + shift).sigmoid()
    return 2 * truth.logit(1e-6), truth.bernoulli(generator=generator).long(), truth


def fitted(spec, logits, labels, held):
    rows = {"calibration": range(200), "held_out": range(200, 200 + held)}
    return calkit.rule(spec, calibrator="ts").fit(None, logits, labels, **rows)


def binomial(mistakes, count, bound):
    return sum(math.comb(count, k) * bound**k * (1 - bound) ** (count - k) for k in range(mistakes + 1))


@given(st.integers(0, 30), st.integers(0, 300), st.sampled_from([1, 3, math.inf]))
def test_the_tests_are_exact(mistakes, more, ratio):
    count, bound = mistakes + more, Fraction(1, 8)
    chance = binomial(mistakes, count, bound)
    if ratio < math.inf and count:
        listed = count * ratio
        wrong = mistakes + math.floor(bound * listed) + 1
        ways = sum(
            math.comb(wrong, k) * math.comb(count + listed - wrong, count - k) for k in range(mistakes + 1)
        )
        chance = max(chance, Fraction(ways, math.comb(count + listed, count)))
    assert risk.Test(1 / 8, 0.9, ratio).passes(np.array([mistakes]), np.array([count])) == (chance <= 0.1)


def test_the_fewest_nodes_are_those_of_the_formula():
    assert [risk.Test(bound, 0.9).fewest for bound in (0.05, 0.01)] == [45, 230]


@pytest.mark.parametrize(
    ("spec", "score", "least", "useful"),
    [
        ("abstain:max_error=0.05", "accuracy", 0.95, 0.97),
        ("flag:precision=0.8", "precision", 0.8, 0.86),
        ("flag:recall=0.9", "recall", 0.9, 0.94),
    ],
)
@pytest.mark.slow
def test_the_promise_holds_as_often_as_stated_and_is_not_met_by_caution(spec, score, least, useful):
    population, _, truth = drawn(999, 50_000, -2)
    values = []
    for seed in range(100):
        chosen = fitted(spec, *drawn(seed, 1200, -2)[:2], 1000).decide(None, population)
        right = truth.where(population > 0, 1 - truth) if score == "accuracy" else truth
        total = truth.sum() if score == "recall" else chosen.sum()
        values.append(float(right[chosen].sum() / total) if chosen.any() else 1)
    assert np.mean(np.array(values) < least) <= 0.16 and np.median(values) < useful


def test_a_recall_threshold_misses_as_many_positives_as_the_binomial_allows():
    logits, labels, _ = drawn(0, 800)
    rule = fitted("flag:recall=0.9", logits, labels, 600)
    flags = rule.decide(None, logits)[rule.held_out][labels[rule.held_out] == 1]
    missed = int((~flags).sum())
    assert binomial(missed, len(flags), 0.1) <= 0.1 < binomial(missed + 1, len(flags), 0.1)


@pytest.mark.parametrize("spec", ["abstain:max_error=0.01", "flag:precision=0.98", "flag:recall=0.99"])
def test_too_few_labels_give_the_safe_decision_and_a_number_that_would_do(spec):
    logits, labels, _ = drawn(1, 20_000)
    with pytest.warns(calkit.CalibrationWarning, match="cannot certify.*would take about"):
        rule = fitted(spec, logits, labels, 100)
    assert not rule.certificate.certified and (rule.decide(None, logits) == ("recall" in spec)).all()
    assert 100 < rule.certificate.needed < 5000
    assert fitted(spec, logits, labels, 3 * rule.certificate.needed).certificate.certified


def test_useless_scores_are_not_promised_a_number():
    logits, labels = drawn(0, 2000)[0], drawn(1, 2000)[1]
    certificate = fitted("abstain", logits, labels, 1800).certificate
    assert (certificate.certified, certificate.needed) == (False, None)


def test_several_labels():
    logits, labels, _ = (each.view(-1, 2) for each in drawn(0, 12_000))
    arguments = {"labels": labels.index_put((torch.arange(0, 3000, 5), torch.tensor(1)), torch.tensor(-1))}
    arguments |= {"calibration": range(3000), "multilabel": True}
    flags = calkit.rule("flag:precision=0.9,positive=1").fit(None, logits, **arguments).decide(None, logits)
    assert 0.89 < labels[flags, 1].float().mean() < 0.94
    answers = calkit.rule("abstain:max_error=0.1").fit(None, logits, **arguments).apply(None, logits)
    wrong = ((answers.probs > 0.5) != labels).any(1)[answers.chosen].float().mean()
    assert 0.04 < wrong < 0.11 and answers.evaluate(labels)["error"] == pytest.approx(float(wrong))
