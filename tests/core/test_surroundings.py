"""A result depends on the arguments as they were at the call, and on nothing else in the process."""

import pytest
import torch

import calkit

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")

RELEASED = "gets:max_epochs=5,preset=paper/cora"


def fit(spec, toy, **changes):
    arguments = {name: getattr(toy, name) for name in ("graph", "logits", "labels", "calibration", "train")}
    return calkit.calibrator(spec).fit(**arguments | changes)


def calibrate(spec, toy, **changes):
    return fit(spec, toy, **changes).predict_proba(changes.get("graph", toy.graph), toy.logits)


def test_logits_refilled_in_place_are_fitted_afresh(toy):
    everyone = {"calibration": torch.arange(60, 300)}
    buffer = toy.logits.flip(0)
    fit(RELEASED, toy, logits=buffer, **everyone)
    refilled = calibrate(RELEASED, toy, logits=buffer.copy_(toy.logits), **everyone)
    assert torch.equal(refilled, calibrate(RELEASED, toy, **everyone))


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_prediction_outlives_its_input(toy, multilabel):
    labels = torch.eye(4)[toy.labels] if multilabel else toy.labels
    model, buffer = fit("ts", toy, labels=labels, multilabel=multilabel), toy.logits.clone()
    result = model.predict(None, buffer)
    buffer.neg_()
    assert torch.equal(result.confidence, model.predict(None, toy.logits).confidence)
    assert torch.equal(result.answers, (toy.logits > 0).long() if multilabel else toy.logits.argmax(1))
