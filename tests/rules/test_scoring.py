import json

import pytest
import torch

from calkit.report import plot_decisions
from calkit.rules import Choices
from calkit.task import Task

PROBS = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.2, 0.8]])
LABELS = [0, 1, 1, 0]


def choices(form, chosen, **more):
    return Choices(form=form, chosen=torch.tensor(chosen).bool(), probs=PROBS, task=Task(), **more)


def test_sets_by_weight_group_and_class():
    sets = choices("sets", [[1, 0], [1, 1], [1, 0], [1, 1]])
    scores = sets.results(LABELS, weights=[1, 1, 2, 0], groups=list("abab"))
    assert (scores["coverage"], scores["size"], scores["singletons"]) == (0.5, 1.25, 0.75)
    assert scores["groups"]["b"] == {"coverage": 1, "size": 2, "singletons": 0}
    second = {"place": 1, "nodes": 2, "coverage": 1 / 3, "size": 4 / 3}
    assert scores["diagnostics"]["class"][1] == pytest.approx(second)


def test_answers_and_flags_with_their_curves():
    answers = choices("answers", [1, 0, 0, 1], promise={"error": 0.1}).results(LABELS)
    assert (answers["answered"], answers["error"]) == (0.5, 0.5)
    assert list(dict.fromkeys(answers["diagnostics"]["right"])) == [1, 0.5, 0.33333]
    flags = choices("flags", [0, 0, 1, 1], positive=1).evaluate(LABELS, nodes=[1, 2, 3])
    assert flags == pytest.approx({"flagged": 2 / 3, "precision": 0.5, "recall": 0.5})
    (axes,) = plot_decisions({"m": json.loads(json.dumps(answers))}).axes
    assert axes.collections[0].get_offsets().tolist() == [[0.5, 0.5]]
    assert list(axes.lines[-1].get_ydata()) == [0.1, 0.1]


def test_a_share_of_nothing_is_left_out():
    nothing = choices("flags", [0, 0, 0, 0], positive=1)
    assert nothing.evaluate(LABELS) == {"flagged": 0, "recall": 0}
    assert not plot_decisions({"m": nothing.results(LABELS)}).axes[0].collections
