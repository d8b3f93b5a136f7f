"""pandas objects are joined by index, and -100 is an unknown label."""

import pandas as pd
import pytest
import torch

import calkit


@pytest.fixture
def frame(toy):
    table = pd.DataFrame(toy.logits.numpy(), index=[f"n{i}" for i in range(300)])
    return table.assign(
        label=toy.labels.numpy(), held=(torch.arange(300) // 100 == 1).numpy(), weight=range(300)
    )


@pytest.mark.parametrize("form", ["mask", "index", "only the held rows"])
def test_rows_are_joined_by_index(toy, frame, form):
    expected = calkit.calibrator("vs").fit(
        None, toy.logits, toy.labels, calibration=range(100, 200), weights=range(300)
    )
    other = frame.sample(frac=1, random_state=0).convert_dtypes()
    other = other[other.held] if form == "only the held rows" else other
    nodes = other.index[other.held] if form == "index" else other.held
    logits = frame[[0, 1, 2, 3]].astype({0: "Float64", 1: "float32"})
    model = calkit.calibrator("vs").fit(None, logits, other.label, calibration=nodes, weights=other.weight)
    assert model.predict_proba(None, toy.logits).equal(expected.predict_proba(None, toy.logits))
    scores = calkit.evaluate(other.label, logits=logits, nodes=nodes)
    assert scores == pytest.approx(
        calkit.evaluate(toy.labels, logits=toy.logits, nodes=range(100, 200)), abs=1e-5
    )


def test_indices_that_do_not_match_are_refused(toy, frame):
    logits, model = frame[[0, 1, 2, 3]], calkit.calibrator("ts")
    with pytest.raises(calkit.InputError, match="different pandas indices"):
        model.fit(None, logits, frame.label.reset_index(drop=True), calibration=range(50))
    with pytest.raises(calkit.InputError, match="sort_index"):
        model.fit(toy.graph, logits.reset_index(drop=True)[::-1], toy.labels, calibration=range(50))


def test_minus_100_and_missing_values_are_unknown(toy):
    model = calkit.calibrator("evidence").fit(
        toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train
    )
    known = toy.labels.index_fill(0, toy.test, -100)
    for form in (known, pd.Series(known, dtype="Int64").replace(-100, pd.NA)):
        assert model.predict_proba(toy.graph, toy.logits, known=form).equal(
            model.predict_proba(toy.graph, toy.logits)
        )
    with pytest.raises(calkit.InputError, match="Node 160 has no label"):
        calkit.evaluate(known, logits=toy.logits)
