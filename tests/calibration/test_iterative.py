"""The cross-validated fit: what it earns, when it stays at its start, and what it reports."""

import math

import pytest
import torch
from example_plugins import FOLDER
from hypothesis import given, settings
from hypothesis import strategies as st

import calkit
from calkit.calibration.folds import Folds
from calkit.data import generate_dataset

NODES = 4000
TEST = torch.arange(2000, NODES)


class Reads(torch.nn.Linear):
    """An outside expert on one column of the features, with torch's own random weights."""

    replayable = True

    def __init__(self, shapes, *, column: int = 0):
        super().__init__(1, shapes.outputs)
        self.column = column

    def forward(self, batch):
        return super().forward(batch.graph.features[:, [self.column]])


class Plugin:
    @calkit.hookimpl
    def calkit_experts(self):
        return {"reads": Reads}


def job(strength, by_degree=False):
    """The right temperature depends on the first feature, or on the degree; the second feature is noise."""
    generator = torch.Generator().manual_seed(0)
    graph = generate_dataset(NODES, 24_000, 0, 3).graph
    features, truth = (
        torch.randn(NODES, 2, generator=generator),
        2 * torch.randn(NODES, 3, generator=generator),
    )
    labels = torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]
    cause = graph.degree[:, None].log() if by_degree else features[:, :1]
    return graph.with_features(features), truth * (strength * cause).exp(), labels


def fitted(spec, data, count, **arguments):
    plugins = [Plugin(), FOLDER / "degree_scaling.py"]
    return calkit.calibrator(spec, plugins=plugins).fit(*data, calibration=torch.arange(count), **arguments)


def nll(model, data):
    return torch.nn.functional.cross_entropy(model.predict(*data[:2]).logits[TEST], data[2][TEST]).item()


@pytest.mark.parametrize("inputs", ["", "inputs=[],"])
@pytest.mark.slow
def test_a_useful_expert_earns_its_place_on_few_nodes(inputs):
    data = job(0.5)
    model = fitted(f"gets:{inputs}experts=[reads,reads:column=1]", data, 300)
    assert nll(model, data) < 0.97 * nll(fitted("ts", data, 300), data)
    assert model.expert_gains["reads"] > 0.01 > model.expert_gains["reads:column=1"]


@pytest.mark.slow
def test_an_outside_calibrator_earns_a_small_gain_and_says_how_far_it_moved():
    data = job(0.8, by_degree=True)
    model, scaling = fitted("degree_ts", data, 400), fitted("ts", data, 400)
    assert nll(model, data) < nll(scaling, data)
    distances = (model.predict_proba(*data[:2]) - scaling.predict_proba(*data[:2])).abs().sum(1) / 2
    assert model.moved == pytest.approx(distances[:400].mean().item(), rel=1e-3)
    assert model.expert_gains == {} and scaling.moved is None
    assert model.epochs == len(model.history["stopping"]) > model.patience


@pytest.mark.parametrize("count", [2, 40, 300])
@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
def test_with_nothing_to_gain_it_stays_at_temperature_scaling(count):
    data = job(0)
    model = fitted("gets:inputs=[],experts=[reads]", data, count)
    assert model.moved == 0 and not any(model.expert_gains.values())
    torch.testing.assert_close(
        *(each.predict_proba(*data[:2]) for each in (model, fitted("ts", data, count)))
    )


@pytest.mark.slow
def test_weights_decide_which_nodes_count():
    graph, logits, labels = data = job(0.5)
    flipped = graph.features.clone()
    flipped[400:1200] *= -1
    misled, spec = (graph.with_features(flipped), logits, labels), "gets:inputs=[],experts=[reads]"
    weights = torch.ones(NODES).index_fill_(0, torch.arange(400, 1200), 1e-3)
    scores = [nll(fitted(spec, misled, 1200, weights=each), data) for each in (weights, None)]
    assert scores[0] < 0.97 * nll(fitted("ts", data, 1200), data) < scores[1]


def test_the_history_ends_with_the_gate_that_is_applied():
    data = job(0.5)
    model = fitted("gets:inputs=[],experts=[reads,reads:column=1],gate=softmax", data, 300)
    assert model.history["gate_weights"].shape == (model.epochs, 2)
    applied = model.predict(*data[:2]).details["expert_weights"][:300].mean(0)
    torch.testing.assert_close(model.history["gate_weights"][-1], applied, atol=1e-4, rtol=0)


@settings(max_examples=20)
@given(st.integers(3, NODES))
def test_no_fold_trains_on_the_nodes_that_judge_it(count):
    folds = Folds(torch.nn.Linear(1, 1), calkit.Context(None, torch.zeros(NODES, 2)), torch.arange(count))
    for fold in folds.folds:
        assert sorted(torch.cat([batch.rows for batch in fold.batches]).tolist()) == list(range(count))
    assert len(folds.held_out_rows.unique()) == len(folds.held_out_rows) >= min(count, 1000)


def test_training_that_diverges_leaves_the_start():
    data = job(0.5)
    model = fitted("cagcn:lr=1e30", data, 300)
    assert model.moved == 0 and math.isfinite(nll(model, data))
