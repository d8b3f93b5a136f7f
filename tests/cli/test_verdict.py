"""`fit`'s check, and weights, groups, priors and reports in the commands."""

import json

import numpy as np
import pandas as pd
import pytest
from generated import communities, fit

import calkit

SCORES = ("--logits", "t.csv::ok,fraud")
FIT = ("fit", *SCORES, "--labels", "t.csv::label", "--calibration", "t.csv::split", "--out", "model")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = communities(0, 900, (0.7, 0.3), known=0.9)
    data.logits, data.weights, data.groups = (
        3 * data.logits,
        1 + 2 * data.labels,
        ["<b>north", "south", "west"] * 300,
    )
    table = pd.DataFrame(data.logits.numpy(), columns=["ok", "fraud"]).rename_axis("id")
    table["label"], table["w"], table["region"] = (
        np.array(["ok", "fraud"])[data.labels],
        data.weights.numpy(),
        data.groups,
    )
    table.assign(split=["train"] * 540 + ["val"] * 270 + ["test"] * 90).to_csv("t.csv")
    return data


def test_fit_says_whether_it_helped_and_what_it_lacked(cli, data, tmp_path):
    done = cli(*FIT, "--groups", "t.csv::region", "--report", "check.html")
    check = calkit.cross_validate(
        "evidence", None, data.logits, data.labels, calibration=data.nodes["calibration"]
    )
    assert done.status == 0 and check["summary"] in done.out and check["verdict"] == "helped"
    assert all(part in done.out for part in ("edges (--edges)", "of the predictions", "south", "floor"))
    page = (tmp_path / "check.html").read_text()
    assert check["summary"] in page and "&lt;b&gt;north" in page and "<b>north" not in page
    assert cli(*FIT, "--no-check").out.splitlines() == ["Fitted evidence for 2 classes, and wrote model."]


def test_fit_names_a_class_without_calibration_nodes(cli, data):
    np.save("honest.npy", (data.labels == 0).numpy())
    assert "No calibration node has 'fraud'" in cli(*FIT, "--calibration", "honest.npy", "-c", "vs").out


@pytest.mark.parametrize("option", ["--report=model", "--report=t.csv", "--no-check --report=x.html"])
def test_a_report_overwrites_nothing(cli, data, tmp_path, option):
    assert cli(*FIT, *option.split()).status == 2 and not (tmp_path / "model").exists()


@pytest.mark.parametrize("prior", ["0.95,0.05", "0.05", "fraud=0.05", "fraud=0.05, ok=0.95", "estimate"])
def test_weights_and_priors_are_those_of_the_api(cli, data, prior):
    cli(*FIT, "--weights", "t.csv::w", "--no-check")
    done = cli("apply", "model", *SCORES, "--prior", prior, "--out", "out.npy")
    model = fit("evidence", data, graph=None, weights=data.weights)
    expected = model.predict(None, data.logits, prior=prior if prior == "estimate" else [0.95, 0.05])
    np.testing.assert_allclose(np.load("out.npy"), expected.probs, atol=1e-4)
    assert f"fraud={expected.prior[1]:.3g}" in done.err


@pytest.mark.parametrize(
    ("prior", "message"), [("1%", "such as"), ("spam=0.1", "ok, fraud"), ("0.5,0.6", "sum to 1")]
)
def test_a_bad_prior_is_one_message(cli, data, prior, message):
    cli(*FIT, "--no-check")
    done = cli("apply", "model", *SCORES, "--prior", prior, "--out", "out.npy")
    assert done.status == 2 and message in done.err


def test_evaluate_takes_weights_and_groups(cli, data, tmp_path):
    options = ("--weights", "t.csv::w", "--groups", "t.csv::region", "--report", "scores.html", "--json")
    found = json.loads(cli("evaluate", *SCORES, "--labels", "t.csv::label", *options).out)
    expected = calkit.evaluate(data.labels, logits=data.logits, weights=data.weights, groups=data.groups)
    assert found.pop("groups")["south"] == pytest.approx(expected.pop("groups")["south"], abs=1e-5)
    assert found == pytest.approx(expected, abs=1e-5)
    assert "south" in (tmp_path / "scores.html").read_text()
