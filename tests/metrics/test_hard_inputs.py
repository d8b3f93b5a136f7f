"""Inputs that break other libraries, for every score on its own."""

import math

import numpy as np
import pytest
import torch

import calkit
from calkit.metrics import SCORES


@pytest.fixture(params=[name for name in SCORES if name != "map"])
def score(request, toy):
    if request.param in ("roc_auc", "average_precision", "ece_positive", "ece_positive_floor"):
        toy.logits, toy.labels = toy.logits[:, :2], toy.labels % 2

    def compute(**changes):
        arguments = {
            "labels": toy.labels,
            "logits": toy.logits,
            "nodes": toy.test,
            "graph": toy.graph,
        } | changes
        return calkit.evaluate(**arguments, metrics=request.param)[request.param]

    return compute


def test_other_forms_of_the_same_input(score, toy):
    labels = np.where(np.arange(300) < 160, np.nan, toy.labels)[:, None]
    expected = pytest.approx(score(), abs=1e-5)
    assert score(labels=labels, nodes=np.arange(300) >= 160) == expected
    assert score(logits=None, probs=toy.logits.softmax(1).numpy()) == expected
    assert score(logits=toy.logits.bfloat16()) == pytest.approx(
        score(logits=toy.logits.bfloat16().double()), abs=1e-5
    )


def test_extreme_input_gives_a_finite_score(score, toy):
    toy.logits[::5] = 0
    assert math.isfinite(score(logits=toy.logits * 400, graph=calkit.Graph([], 300)))
    assert math.isfinite(score(logits=None, probs=torch.eye(toy.logits.shape[1])[toy.logits.argmax(1)]))


def test_bad_input_is_named(score, toy):
    with pytest.raises(calkit.InputError, match="logits="):
        score(logits=None, probs=toy.logits)
    with pytest.raises(calkit.InputError, match=r"299.*300"):
        score(nodes=np.ones(299, bool))
    toy.labels[177] = -1
    with pytest.raises(calkit.InputError, match="177 has no label"):
        score()
    toy.logits[211] = torch.nan
    with pytest.raises(calkit.InputError, match="row 211"):
        score(nodes=[211, 212])
