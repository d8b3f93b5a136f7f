import pytest
import torch
from generated import communities, fit, nll

import calkit
from calkit.calibration.cross_validation import hold_out
from calkit.calibration.examples import Examples
from calkit.task import Task


def check(spec, data, **changes):
    arguments = {"graph": data.graph, "logits": data.logits, "labels": data.labels, **data.nodes}
    return calkit.cross_validate(spec, **arguments | changes)


def test_it_foretells_the_test_scores():
    data = communities(0)
    result, probs = check("evidence", data), fit("evidence", data).predict_proba(data.graph, data.logits)
    assert result["before"] == pytest.approx(
        calkit.evaluate(data.labels, logits=data.logits, nodes=data.nodes["calibration"])
    )
    low, high = result["intervals"]["after"]["nll"]
    assert low < nll(data, probs) < high < result["before"]["nll"]
    assert result["changed"] == pytest.approx(
        (probs.argmax(1) != data.logits.argmax(1)).float().mean().item(), abs=0.08
    )
    assert (result["verdict"], result["lacked"]) == ("helped", [])
    assert result["used"] == ["logits", "edges", "features", "training nodes", "known labels"]


@pytest.mark.parametrize("spec", ["evidence", "vs", "gets:max_epochs=5", "correct_smooth"])
def test_no_label_of_a_fold_reaches_its_predictions(spec):
    data = communities(0, 450)

    def held_out(labels):
        examples = Examples.of(Task(), data.graph, data.logits, None, labels, **data.nodes, weights=None)
        return hold_out(calkit.calibrator(spec), examples)

    first = held_out(data.labels)
    fold = first.places % 3 == 0
    second = held_out(data.labels.index_fill(0, first.rows[fold], 0))
    assert second.after[fold].equal(first.after[fold])
    assert not second.after[~fold].equal(first.after[~fold])


def test_the_interval_covers_the_truth_about_95_times_in_100():
    data, covered = communities(0, 20_000), 0
    truth = calkit.evaluate(data.labels, logits=data.logits)["nll"]
    for start in range(0, 8000, 200):
        result = check("ts", data, graph=None, train=None, calibration=range(start, start + 200))
        low, high = result["intervals"]["before"]["nll"]
        covered += low < truth < high and high - low < 0.5
    assert covered >= 35


@pytest.mark.parametrize(
    ("scale", "nodes", "verdict"),
    [(3, 1000, "helped"), (1, 3000, "no difference"), (1, 20, "too few labels"), (3, 1, "too few labels")],
)
def test_the_verdict(scale, nodes, verdict):
    data = communities(0)
    result = check("ts", data, logits=scale * data.logits, train=None, calibration=range(nodes))
    assert result["verdict"] == verdict and verdict in result["summary"]
    assert (result["used"], result["lacked"]) == (["logits"], [])


def test_it_names_what_was_lacking():
    data = communities(0, 600)
    assert check("evidence", data, graph=None, train=None)["lacked"] == [
        "edges",
        "features",
        "training nodes",
    ]
    assert check("evidence", data, graph=data.graph.with_features(None))["lacked"] == ["features"]
    assert check("vs", data, train=None, calibration=data.labels != 2)["absent_classes"] == [2]


def test_a_fitted_calibrator_stays_as_it_is_and_labels_may_be_several(toy):
    model = calkit.calibrator("ts").fit(None, toy.logits, toy.labels, calibration=toy.calibration)
    temperature, tags = model.temperature, torch.eye(4)[toy.labels]
    result = calkit.cross_validate(model, None, toy.logits, tags, calibration=range(300), multilabel=True)
    assert model.temperature == temperature and result["after"]["nll"] <= result["before"]["nll"] + 0.01
