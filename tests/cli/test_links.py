"""Pairs of nodes through the commands."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from links import fit, ring

import calkit

GRAPH = ("--edges", "edges.csv", "--features", "nodes.csv")
ONE_TABLE = ("--pairs", "pairs.csv", "--logits", "pairs.csv", "--labels", "pairs.csv")


def named(nodes):
    """Names in the order of the numbers."""
    return [f"n{node:04}" for node in nodes.tolist()]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ring()
    source, target = map(named, data.graph.edge_index)
    pd.DataFrame({"source": source, "target": target}).to_csv("edges.csv", index=False)
    features = pd.DataFrame(data.graph.features.numpy(), pd.Index(named(torch.arange(1500)), name="id"))
    features.add_prefix("x").to_csv("nodes.csv")
    columns = dict(zip(("source", "target"), map(named, data.pairs), strict=True))
    table = pd.DataFrame(columns | {"logit": data.scores, "label": data.labels, "split": "test"})
    table.loc[data.calibration.numpy(), "split"] = "val"
    table.to_csv("pairs.csv", index=False)
    return table


def expected(graph=None):
    data = ring()
    return fit("evidence", data, graph).predict_proba(graph or data.graph, data.scores, pairs=data.pairs)[
        :, 1
    ]


@pytest.mark.slow
def test_fit_apply_and_evaluate_give_what_python_gives(cli, table):
    fitted = cli(
        "fit", *GRAPH, *ONE_TABLE, "--calibration", "pairs.csv", "--out", "model", "--report", "r.html"
    )
    assert "Calibration helped" in fitted.out and "base rate of 50%" in fitted.out
    assert "base rate of 50%" in Path("r.html").read_text("utf-8")
    new = table.sample(frac=0.5, random_state=0)
    new[["source", "target", "logit"]].to_csv("new.csv", index=False)
    scored = ("--pairs", "new.csv", "--logits", "new.csv")
    assert "base rate of 50%" in cli("apply", "model", *GRAPH, *scored, "--out", "out.csv").err
    out = pd.read_csv("out.csv")
    assert out[["source", "target"]].equals(new[["source", "target"]].reset_index(drop=True))
    np.testing.assert_allclose(out["p_1"], expected()[new.index], atol=1e-4)
    new.sample(frac=1, random_state=1).to_csv("truth.csv", index=False)
    files = ("--pairs", "truth.csv", "--labels", "truth.csv", "--probs", "out.csv", "--edges", "edges.csv")
    scores = json.loads(cli("evaluate", *files, "--json", "--report", "e.html").out)
    wanted = calkit.evaluate(new["label"].to_numpy(), probs=out["p_1"].to_numpy())
    assert scores["nll"] == pytest.approx(wanted["nll"], abs=1e-4) and "ece_degree" in scores
    rare = cli("apply", "model", *GRAPH, *scored, "--prior", "0.999,0.001", "--out", "rare.npz")
    assert "base rate" not in rare.err and list(np.load("rare.npz")["source"]) == list(new["source"])
    assert np.load("rare.npz")["probs"][:, 1].mean() < out["p_1"].mean() / 2


@pytest.mark.parametrize("layout", ["by ends", "by ids", "by position", "named ends", "no header", "archive"])
def test_the_ways_to_match_rows_to_pairs(cli, table, layout):
    data, shuffled = ring(), table.sample(frac=1, random_state=0)
    files = dict.fromkeys(("pairs", "logits", "labels", "calibration"), "pairs.csv")
    if layout == "by ends":
        shuffled[["source", "target", "label"]].rename(columns={"source": "src"}).to_parquet("labels.parquet")
        shuffled.query("split == 'val'")[["source", "target"]].to_csv("val.csv", index=False)
        files |= {"labels": "labels.parquet", "calibration": "val.csv"}
    elif layout == "by ids":
        shuffled.drop(columns="label").to_csv("pairs.csv", index_label="pair_id")
        table["label"].to_csv("labels.csv", index_label="pair_id")
        files["labels"] = "labels.csv"
    elif layout == "by position":
        np.save("logits.npy", data.scores.numpy()), np.savetxt("val.txt", data.calibration.numpy(), "%d")
        files |= {"logits": "logits.npy", "calibration": "val.txt"}
    elif layout == "named ends":
        table.rename(columns={"source": "user_id", "target": "friend_id"}).to_csv("pairs.csv", index=False)
        files["pairs"] += "::user_id,friend_id"
    elif layout == "no header":
        table.to_csv("pairs.csv", index=False, header=False)
        files = {
            role: f"pairs.csv::{use},header=no" for role, use in zip(files, ("1,2", 3, 4, 5), strict=True)
        }
    graph = GRAPH
    if layout == "archive":
        arrays = {"edge_label_index": data.pairs, "edge_label": data.labels, "val_idx": data.calibration}
        np.savez(
            "d.npz", **arrays, logits=data.scores, edge_index=data.graph.edge_index, x=data.graph.features
        )
        files, graph = dict.fromkeys(files, "d.npz"), ("--edges", "d.npz", "--features", "d.npz")
    arguments = [word for role, file in files.items() for word in (f"--{role}", file)]
    fitted = cli("fit", *graph, *arguments, "--out", "model", "--no-check")
    assert "base rate of 50%" in fitted.out, fitted.err
    applied = cli("apply", "model", *graph, *arguments[:4], "--out", "out.npy")
    assert applied.status == 0, applied.err
    np.testing.assert_allclose(np.load("out.npy")[:, 1], expected(), atol=1e-4)


def test_without_features_a_node_may_have_no_edge(cli, table):
    assert cli("fit", *GRAPH[:2], *ONE_TABLE, "--calibration", "pairs.csv", "--out", "model").status == 0
    Path("new.csv").write_text(
        f"source,target,logit\nnewcomer,n0001,0.5\n{table.source[0]},{table.target[0]},0.5\n"
    )
    scored = ("--pairs", "new.csv", "--logits", "new.csv")
    assert cli("apply", "model", *GRAPH[:2], *scored, "--out", "out.npy").status == 0
    graph = calkit.Graph(ring().graph.edge_index, 1501)
    pairs = torch.cat([torch.tensor([[1500], [1]]), ring().pairs[:, :1]], 1)
    wanted = calkit.load("model").predict_proba(graph, [0.5, 0.5], pairs=pairs)
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-6)


@pytest.mark.slow
def test_a_rule(cli, table):
    rule = ("--rule", "flag:recall=0.9", "--calibration", "pairs.csv")
    assert cli("fit", *GRAPH, *ONE_TABLE, *rule, "--out", "model").status == 0
    assert "pairs are flagged" in cli("apply", "model", *GRAPH, *ONE_TABLE[:4], "--out", "out.csv").err
    files = ("--pairs", "pairs.csv", "--labels", "pairs.csv", "--probs", "out.csv", "--decisions", "out.csv")
    found = json.loads(cli("evaluate", *files, *GRAPH[:2], "--json").out)["decisions"]["flags"]
    assert found["recall"] == pytest.approx(pd.read_csv("out.csv")["flagged_1"][table.label == 1].mean())
    assert found["recall"] > 0.88


@pytest.mark.slow
def test_mistakes(cli, table):
    table.iloc[[0, 0, 1]].to_csv("twice.csv", index=False)
    table.iloc[:2].to_csv("two.csv", index=False)
    table.assign(source=table.target, target=table.source).to_csv("reversed.csv", index=False)
    table.replace("n0001", "stranger").to_csv("strange.csv", index=False)
    np.save("short.npy", np.zeros(5))
    cli("fit", *GRAPH, *ONE_TABLE, "--calibration", "pairs.csv", "--out", "model", "--no-check")
    for message, (pairs, logits) in {
        "is several times in twice.csv": ("twice.csv", "two.csv"),
        "is not in pairs.csv": ("pairs.csv", "reversed.csv"),
        "no row for": ("pairs.csv", "two.csv"),
        "'stranger' is not among the 1500 nodes": ("strange.csv", "strange.csv"),
        f"do not fit the {len(table)} pairs": ("pairs.csv", "short.npy"),
    }.items():
        done = cli("apply", "model", *GRAPH, "--pairs", pairs, "--logits", logits, "--out", "out.csv")
        assert done.status and message in " ".join(done.err.split())
    assert "Pass --pairs" in cli("apply", "model", *GRAPH, "--logits", "short.npy", "--out", "out.csv").err
    assert "pair task" in cli("fit", *GRAPH, *ONE_TABLE, "--calibration", "x", "-c", "gets", "--out", "m").err
    assert "makes its own pairs" in cli("run", "--links", "hard", *ONE_TABLE).err
    assert "random or hard" in cli("run", "--links", "easy").err
    assert "needs their --labels" in cli("run", *GRAPH, "--pairs", "pairs.csv").err
    assert not Path("out.csv").exists()


def rows_by_calibrator(folder="calkit-results"):
    results = json.loads(Path(folder, "results.json").read_text("utf-8"))
    assert not results["failures"]
    return {row["calibrator"]: row for row in results["rows"] if row["shift"] == "none"}


@pytest.mark.slow
def test_run_on_given_scores(cli):
    done = cli(
        "run", *GRAPH, *ONE_TABLE, "--calibration", "pairs.csv", "--test", "pairs.csv", "--rule", "sets"
    )
    rows, data = rows_by_calibrator(), ring()
    assert list(rows) == ["uncalibrated", "ts", "vs", "evidence"] and "base rate of 50%" in " ".join(
        done.out.split()
    )
    wanted = calkit.evaluate(data.labels, probs=expected(), nodes=data.test)["nll"]
    assert rows["evidence"]["nll"] == pytest.approx(wanted, abs=1e-3)
    assert rows["evidence"]["decisions"]["sets"]["coverage"] > 0.85


@pytest.mark.slow
def test_run_splits_edges_and_trains(cli):
    options = ("--runs", 1, "--epochs", 5, "-c", "vs", "-c", "evidence")
    cli("run", *GRAPH, "--links", "random", *options, "--shift", "edges", "--ensemble", 2, "--loss", "focal")
    easy = rows_by_calibrator()
    assert "base rate of 50%" in Path("calkit-results/report.html").read_text("utf-8")
    cli("run", *GRAPH, "--links", "hard", *options, "--loss", "focal")  # into the same folder
    hard = rows_by_calibrator()
    assert easy["evidence"]["nll"] < 0.5 * easy["vs"]["nll"] and easy["vs"]["roc_auc"] > 0.65
    assert hard["vs"]["roc_auc"] < 0.6
