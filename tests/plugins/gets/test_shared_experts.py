"""The signals against dense formulas, and the log-linear fit against refits."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

import calkit
from calkit.data import generate_dataset
from calkit_plugins.gets.log_linear import _Regression
from calkit_plugins.gets.signals import SIGNALS, Agreement, Answers

ONLY_SIGNALS = f"gets:inputs=[{','.join(SIGNALS)}]"


@pytest.fixture(scope="module")
def noisy():
    """A classifier that saw neither the edges nor the features, both of which go with the labels."""
    data = generate_dataset(3000, 24_000, 12, 4)
    noise = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    return data.graph, noise + 1.5 * torch.eye(4)[data.labels], data.labels


def nll(model, graph, logits, labels):
    return torch.nn.functional.cross_entropy(model.predict(graph, logits).logits[300:], labels[300:]).item()


def fitted(spec, job):
    return calkit.calibrator(spec).fit(*job, calibration=torch.arange(300))


def test_agreement_is_the_neighbours_mean_probability(toy):
    answers = Answers(calkit.Context(toy.graph, toy.logits), torch.tensor(2.0))
    adjacency = toy.graph.adjacency.to_dense()
    mean, probs = adjacency / adjacency.sum(1, keepdim=True), (toy.logits / 2).softmax(1)
    expected = [(each @ probs).gather(1, probs.argmax(1, keepdim=True)) for each in (mean, mean @ mean)]
    torch.testing.assert_close(Agreement(calkit.Shapes(3)).columns(answers), expected)


def test_the_mode_and_the_held_out_loss_are_those_of_refits():
    random = np.random.default_rng(0)
    design, logits = random.normal(size=(120, 3)), 2 * random.normal(size=(120, 3))
    gaps = logits - logits.max(1, keepdims=True)
    labels = (gaps * np.exp(0.4 * design[:, :1]) + random.gumbel(size=gaps.shape)).argmax(1)
    arrays = (design, np.arange(3), gaps.astype(np.float32), labels)
    regression = _Regression(*map(torch.from_numpy, arrays), None)
    regression.solve()

    def losses(weight):
        return -log_softmax(gaps * np.exp(design @ weight)[:, None], 1)[np.arange(120), labels]

    def mode(counts):
        precision = regression.precision.numpy()
        return minimize(lambda w: counts @ losses(w) + precision @ w**2 / 2, np.zeros(3)).x

    np.testing.assert_allclose(regression.weight, mode(np.ones(120)), atol=2e-3)
    refitted = np.mean([losses(mode(counts))[row] for row, counts in enumerate(1 - np.eye(120))])
    assert regression.held_out_loss() == pytest.approx(refitted, abs=3e-3)


@pytest.mark.parametrize("signal", ["agreement", "resemblance"])
def test_a_signal_that_matters_gains_without_labels_or_new_predictions(signal, noisy):
    graph, logits, _ = noisy
    model = fitted(f"gets:inputs=[{signal},class]", noisy)
    assert nll(model, *noisy) < 0.97 * nll(fitted("ts", noisy), *noisy)
    assert model.expert_gains[signal] > 0 > model.expert_gains["class"]
    assert torch.equal(model.predict_proba(graph, logits).argmax(1), logits.argmax(1))
    assert model.fitted.reads == {"graph"}


@pytest.mark.parametrize("part", ["edges", "features"])
def test_rows_in_another_order_give_temperature_scaling(part, noisy):
    graph, logits, labels = noisy
    order = torch.randperm(3000, generator=torch.Generator().manual_seed(0))
    edges = order[graph.edge_index] if part == "edges" else graph.edge_index
    wrong = calkit.Graph(edges, 3000, graph.features[order] if part == "features" else graph.features)
    scores = [nll(fitted(spec, noisy), wrong, logits, labels) for spec in (ONLY_SIGNALS, "ts")]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)


def test_a_preset_refuses_signals():
    with pytest.raises(calkit.InputError, match="paper preset"):
        calkit.calibrator("gets", preset="paper/cora", inputs=["agreement"])
