"""An ensemble's scores stand for its mean probability, wherever scores are read."""

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import calkit
from calkit.io import load_inputs
from calkit.task import Task


def ensemble(members=3, n=300, classes=4, seed=0):
    return 3 * torch.randn(members, n, classes, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 9), st.integers(2, 6), st.booleans(), st.booleans())
def test_the_probabilities_are_the_members_mean(members, n, classes, multilabel, as_probs):
    logits, task = ensemble(members, n, classes).double().numpy(), Task.of(multilabel)
    probs = scipy.special.expit(logits) if multilabel else scipy.special.softmax(logits, axis=2)
    read = task.read_scores(None, probs) if as_probs else task.read_scores(logits, None)
    np.testing.assert_allclose(task.probs(read), probs.mean(0), atol=1e-9)


def test_tiny_probabilities_and_single_columns_survive():
    logits = torch.tensor([[[-500.0]], [[-600.0]]])
    assert Task().read_scores(logits, None)[0].tolist() == pytest.approx([0, -500 - np.log(2)], abs=1e-3)
    assert Task.of(True).read_scores(logits, None).item() == pytest.approx(-500 - np.log(2))


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"logits": ensemble().index_fill(0, torch.tensor(1), torch.nan)}, "NaN"),
        ({"logits": [torch.zeros(300, 4), torch.zeros(300, 3)]}, "differ in shape"),
        ({"logits": torch.zeros(0, 300, 4)}, "shape"),
        ({"probs": torch.tensor([0.2, 0.3]).view(2, 1, 1).expand(2, 300, 4)}, "sums to 0.8"),
    ],
)
def test_each_member_is_checked(toy, scores, message):
    with pytest.raises(calkit.InputError, match=message):
        calkit.evaluate(toy.labels, **scores)


def test_fit_predict_evaluate_and_files_take_an_ensemble(toy, tmp_path):
    stack = ensemble() + 3 * torch.eye(4)[toy.labels]
    mean = stack.softmax(2).mean(0)
    fitted = [
        calkit.calibrator("ts").fit(None, z, toy.labels, calibration=toy.calibration)
        for z in (stack, mean.log())
    ]
    torch.testing.assert_close(
        fitted[0].predict_proba(None, list(stack)), fitted[1].predict_proba(None, mean.log())
    )
    expected = calkit.evaluate(toy.labels, probs=mean)["nll"]
    assert calkit.evaluate(toy.labels, logits=stack)["nll"] == pytest.approx(expected, rel=1e-5)
    np.save(tmp_path / "stack.npy", stack.numpy())
    torch.testing.assert_close(load_inputs(logits=tmp_path / "stack.npy").logits.softmax(1), mean)


@pytest.mark.pyg(layers=False)
def test_calibrate_model_takes_a_model_that_returns_an_ensemble(toy):
    from torch_geometric.data import Data

    class Members(torch.nn.Module):
        def forward(self, x, edge_index):
            return ensemble() + 3 * torch.eye(4)[toy.labels]

    data, stack = Data(toy.features, toy.edge_index, y=toy.labels), Members()(None, None)
    wrapped = calkit.calibrate_model(Members(), data, "ts", calibration=toy.calibration)
    direct = calkit.calibrator("ts").fit(None, stack, toy.labels, calibration=toy.calibration)
    torch.testing.assert_close(wrapped(data.x, data.edge_index).exp(), direct.predict_proba(None, stack))
