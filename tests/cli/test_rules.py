"""Rules in `fit`, `apply`, `evaluate` and `run`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generated import communities

import calkit

CLASSES = ["ok", "<b>$odd", "fraud"]
INPUTS = ("--logits", "t.csv::z_*", "--edges", "edges.csv")
LABELS = ("--labels", "t.csv::known", "--train", "t.csv::split", "--calibration", "t.csv::split")
FIT = ("fit", *INPUTS, *LABELS, "--out", "model", "-q")
APPLY = ("apply", "model", *INPUTS, "--known", "t.csv::known")
RULES = {
    "sets:coverage=0.95": [f"in_set_{name}" for name in CLASSES],
    "abstain:max_error=0.2": ["answered"],
    "flag:precision=0.6,positive=2": ["flagged_fraud"],
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = communities(0, 1500, (0.4, 0.3, 0.3), known=0.8)
    data.graph, data.groups = data.graph.with_features(None), ["<b>north", "south", "west"] * 500
    data.ids = np.array([f"n{row:04}" for row in range(1500)])
    table = pd.DataFrame(
        data.logits.numpy(), pd.Index(data.ids, name="id"), [f"z_{name}" for name in CLASSES]
    )
    table["label"], table["known"] = np.array(CLASSES)[data.labels], np.array([*CLASSES, ""])[data.known]
    table["region"], table["split"] = data.groups, ["train"] * 800 + ["val"] * 400 + ["test"] * 300
    data.table = table
    table[::-1].to_csv("t.csv")
    pd.DataFrame(data.ids[data.edge_index.T], columns=["source", "target"]).to_csv("edges.csv", index=False)
    return data


def in_python(data, spec, **more):
    rule = calkit.rule(spec).fit(data.graph, data.logits, data.labels, **data.nodes, **more)
    return rule.apply(data.graph, data.logits)


@pytest.mark.parametrize(("spec", "columns"), RULES.items())
def test_files_give_the_decisions_and_scores_of_python(cli, data, spec, columns):
    expected = in_python(data, spec)
    assert expected.certificate.certified and not expected.chosen.all()
    assert cli(*FIT, "--rule", spec, "--no-check").status == 0
    scores = expected.evaluate(data.labels, nodes=data.test, groups=data.groups)
    for out in "out.csv", "out.parquet", "out.npz", "out.safetensors":
        assert cli(*APPLY, "--out", out).status == 0
        scored = ("--labels", "t.csv::label", "--nodes", "t.csv::split", "--groups", "t.csv::region")
        done = cli("evaluate", "--probs", out, "--decisions", out, *scored, "--json")
        assert list(json.loads(done.out)["decisions"].values()) == [scores], done.err
    written = pd.read_csv("out.csv", index_col="id").loc[data.ids, columns]
    assert (written.to_numpy() == expected.chosen.view(1500, -1).numpy()).all()
    cli(*APPLY, "--out", "out.npy")
    assert (np.load("out.npy")[::-1] == expected.chosen.numpy()).all()


@pytest.mark.parametrize("spec", ["sets:by=group", "flag:recall=0.8,positive=fraud"])
def test_fit_says_what_is_promised_and_draws_it(cli, data, spec):
    done = cli(*FIT, "-c", "ts", "--rule", spec, "--groups", "t.csv::region", "--report", "page.html")
    rule, page = calkit.load("model"), Path("page.html").read_text()
    assert rule.calibrator.name == "ts" and rule.certificate.summary in " ".join(done.out.split())
    assert "Decisions: " in page and "<b>" not in page


def test_groups_and_held_out_nodes_come_from_files(cli, data):
    data.table.assign(known=data.table["label"], part=["", "held_out"] * 750)[1200:].to_csv("fresh.csv")
    more = (
        "--labels",
        "t.csv::label",
        "--held-out",
        "fresh.csv::part,value=held_out",
        "--groups",
        "t.csv::region",
    )
    assert cli(*FIT, "--rule", "sets:by=group", *more, "--no-check", "--embed-labels").status == 0
    assert cli("apply", "model", *INPUTS, "--out", "out.npy").status == 0
    expected = in_python(data, "sets:by=group", held_out=data.test[1::2], groups=data.groups)
    assert (np.load("out.npy")[::-1] == expected.chosen.numpy()).all()


def test_a_grown_graph_finds_the_held_out_nodes_by_their_ids(cli, data):
    cli(*FIT, "--rule", "sets:coverage=0.95", "--no-check")
    held = data.ids[calkit.load("model").held_out]
    new = data.table[-50:].rename(index=lambda name: f"a{name}")
    pd.concat([data.table, new]).to_csv("t.csv")
    assert cli(*APPLY, "--out", "out.csv").status == 0
    sets = pd.read_csv("out.csv", index_col="id").loc[held]
    covered = sum(sets.loc[name, f"in_set_{data.table['label'][name]}"] for name in held)
    assert covered == 191  # ceil(201 * 0.95)
    data.table.loc[held[0], "known"] = ""
    pd.concat([data.table, new]).to_csv("t.csv")
    assert f"'{held[0]}' has no label" in cli(*APPLY, "--out", "x.csv").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--rule", "set"), "Did you mean 'sets'"),
        (("--rule", "flag"), "exactly one of precision and recall"),
        (("--rule", "flag:recall=0.9,positive=frad"), "Did you mean 'fraud'"),
        (("--rule", "sets:coverage=95"), "coverage"),
        (("--rule", "sets:by=group"), "--groups"),
        (("--rule", "sets:calibrator=vs", "-c", "ts"), "once"),
        (("--held-out", "t.csv::split,value=test"), "Pass --rule"),
        (("--rule", "sets", "--held-out", "t.csv::split,value=train"), "cannot set a threshold"),
    ],
)
def test_fit_refuses_with_the_cause(cli, data, arguments, message):
    done = cli(*FIT, *arguments)
    assert done.status == 2 and message in done.err and not Path("model").exists()


def test_apply_and_evaluate_refuse_with_the_cause(cli, data):
    cli(*FIT, "-c", "ts", "--no-check")
    assert "has no rule" in cli(*APPLY, "--groups", "t.csv::region", "--out", "out.csv").err
    cli(*FIT, "-c", "ts", "--rule", "sets", "--no-check")
    assert "takes no prior" in cli(*APPLY, "--prior", "estimate", "--out", "out.csv").err
    assert "--edges" in cli("apply", "model", *INPUTS[:2], "--out", "out.csv").err
    done = cli("evaluate", *INPUTS, "--labels", "t.csv::label", "--decisions", "t.csv")
    assert "has no decisions" in done.err


@pytest.mark.slow
def test_run_tries_each_rule_on_each_calibrator_and_scores_groups(cli, data):
    files = (*INPUTS, "--labels", "t.csv::label", "--train", "t.csv::split", "--groups", "t.csv::region")
    rules = [part for spec in (*RULES, "sets:by=group") for part in ("--rule", spec)]
    done = cli("run", *files, "-c", "ts", "-c", "evidence", *rules, "--runs", 2, "--out", "out", "-q")
    assert done.status == 0 and "set size" in done.out and "coverage by group" in done.out
    rows = json.loads(Path("out/results.json").read_text())["rows"]
    assert all(row["groups"].keys() == set(data.groups) for row in rows)
    decided = [row["decisions"] for row in rows if row["calibrator"] != "uncalibrated"]
    assert len(decided) == 4 and all(0.9 < each["sets:coverage=0.95"]["coverage"] < 1 for each in decided)
    assert Path("out/report.html").read_text().count("<h3>Decisions: ") == 4
    assert "sets:coverage=0.95 size" in Path("out/summary.csv").read_text()
    cli("run", *files, "-c", "ts", "--rule", "sets:coverage=0.8", "--runs", 1, "--out", "out", "-q")
    assert list(json.loads(Path("out/results.json").read_text())["rows"][1]["decisions"]) == [
        "sets:coverage=0.8"
    ]


def test_run_sets_the_threshold_again_on_a_damaged_graph(tmp_path):
    settings = {"rules": ["sets:coverage=0.95"], "shifts": ["noise:strength=0.5"], "epochs": 30, "runs": 1}
    results = calkit.experiment.run_experiment(calkit.experiment.Config(calibrators=["ts"], **settings))
    plain, damaged = (row["decisions"]["sets:coverage=0.95"] for row in results["rows"] if "decisions" in row)
    assert damaged["size"] > plain["size"] and min(plain["coverage"], damaged["coverage"]) > 0.92


def test_several_labels_go_through_the_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2000, 3, generator=generator)
    labels = logits.sigmoid().bernoulli(generator=generator)
    np.savez("d.npz", logits=logits, labels=labels, calibration=np.arange(1000), test=np.arange(1000, 2000))
    files = ("--labels", "d.npz", "--multilabel")
    fit = cli(
        "fit", "--logits", "d.npz", *files, "--calibration", "d.npz", "--rule", "sets", "--out", "model"
    )
    assert fit.status == cli("apply", "model", "--logits", "d.npz", "--out", "out.csv").status == 0
    done = cli(
        "evaluate", "--probs", "out.csv", "--decisions", "out.csv", *files, "--nodes", "d.npz", "--json"
    )
    assert json.loads(done.out)["decisions"]["sets"]["coverage"] == pytest.approx(0.95, abs=0.02)
