"""`calkit fit`, `apply` and `evaluate` agree with the Python API, under the user's ids and class names."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import calkit
from calkit.io import load_inputs

CLASSES = ["zebra", "ant", "Emu, large", "=cow"]
IDS = np.array([f"n{node:03}" for node in range(300)])
FIT = ["fit", "--logits", "logits.csv", "--labels", "labels.csv", "--calibration", "split.csv"]
APPLY = ["apply", "model.safetensors", "--logits", "logits.csv"]
GRAPH = ["--edges", "edges.csv", "--features", "features.csv", "--train", "split.csv"]


@pytest.fixture(autouse=True)
def files(toy, tmp_path, monkeypatch):
    """The toy graph as CSV files, each with its rows in another order."""
    monkeypatch.chdir(tmp_path)
    labels = pd.DataFrame({"label": np.array(CLASSES)[toy.labels]})
    tables = {
        "logits": pd.DataFrame(toy.logits.double(), columns=CLASSES),
        "features": pd.DataFrame(toy.features.double()).add_prefix("f"),
        "labels": labels,
        "known": labels[:160],
        "split": pd.DataFrame({"split": np.repeat(["train", "val", "test"], [60, 100, 140])}),
    }
    for seed, (name, table) in enumerate(tables.items()):
        table.set_index(IDS[: len(table)]).sample(frac=1, random_state=seed).to_csv(
            f"{name}.csv", index_label="id"
        )
    np.savetxt("edges.csv", IDS[toy.edge_index.T], "%s", ",")


@pytest.fixture
def run(cli):
    def succeed(*arguments):
        result = cli(*arguments)
        assert result.status == 0 and "Warning" not in result.err, result.err
        return result.out

    return succeed


def fitted(toy, spec):
    model = calkit.calibrator(spec)
    return model.fit(toy.graph, toy.logits.double(), toy.labels, calibration=toy.calibration, train=toy.train)


@pytest.mark.parametrize(
    "spec", ["ts", "vs", "gets:max_epochs=5", "gats:max_epochs=5", "evidence:rerank=true", None]
)
def test_fit_and_apply_agree_with_the_api(toy, run, spec):
    run(*FIT, *GRAPH, *(["-c", spec] if spec else []), "--out", "model.safetensors")
    run(*APPLY, *GRAPH, "--known", "known.csv", "--out", "out.csv")
    table = pd.read_csv("out.csv", index_col="id")
    assert table.index.tolist() == pd.read_csv("logits.csv").id.tolist()
    expected = fitted(toy, spec or "evidence").predict_proba(toy.graph, toy.logits.double())
    np.testing.assert_allclose(table.loc[IDS, [f"p_{name}" for name in CLASSES]], expected, atol=1e-5)
    assert table.prediction[IDS].str.lstrip("'").tolist() == [CLASSES[best] for best in expected.argmax(1)]


def test_the_default_needs_no_edges(run):
    run(*FIT, "--out", "model.safetensors")
    run(*APPLY, "--out", "out.csv")
    assert calkit.load("model.safetensors").name == "evidence"


def test_embedded_labels_stand_for_known(run):
    run(*FIT, *GRAPH, "--embed-labels", "--out", "model.safetensors")
    run(*APPLY, *GRAPH, "--known", "known.csv", "--out", "given.csv")
    run(*APPLY, *GRAPH[:4], "--out", "embedded.csv")
    assert Path("given.csv").read_text() == Path("embedded.csv").read_text()


def test_suspects_are_the_least_confident_answers(toy, run):
    run(*FIT, *GRAPH, "--out", "model.safetensors")
    table = pd.read_csv(io.StringIO(run(*APPLY, *GRAPH, "--known", "known.csv", "--suspects", 20)))
    lowest = (
        fitted(toy, "evidence").predict(toy.graph, toy.logits.double()).confidence.topk(20, largest=False)
    )
    assert table.id.tolist() == IDS[lowest.indices].tolist()
    np.testing.assert_allclose(table.classifier_confidence, lowest.values, atol=1e-4)
    assert (table.classifier_prediction != table.alternative).all()
    assert (toy.logits.argmax(1) != toy.labels)[lowest.indices].float().mean() > 0.8


def written(path):
    """The probabilities in an output, and its other columns with classes as numbers."""
    if path.suffix == ".npz":
        return dict(np.load(path))
    if path.suffix in (".pt", ".safetensors"):
        return torch.load(path) if path.suffix == ".pt" else safetensors.torch.load_file(path)
    table = (
        pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, sep=None, engine="python")
    )
    named = table.filter(like="prediction").map(lambda name: CLASSES.index(name.lstrip("'")))
    return {**table, **named, "probs": table[[f"p_{name}" for name in CLASSES]]}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npz", ".pt", ".safetensors"])
def test_columns_that_go_together_refer_to_the_same_class(toy, cli, run, suffix):
    run(*FIT, *GRAPH, "-c", "evidence:rerank=true", "--out", "model.safetensors")
    done = cli(*APPLY, *GRAPH, "--known", "known.csv", "--out", f"out{suffix}", "--suspects", 300)
    out = {name: np.asarray(values) for name, values in written(Path(f"out{suffix}")).items()}
    rows, own = np.arange(300), pd.read_csv("logits.csv", index_col="id").to_numpy().argmax(1)
    assert (out["prediction"] == out["probs"].argmax(1)).all() and (out["classifier_prediction"] == own).all()
    assert (out["confidence"] == out["probs"][rows, out["prediction"]]).all()
    np.testing.assert_allclose(out["classifier_confidence"], out["probs"][rows, own], atol=1e-6)
    changed = (out["prediction"] != own).sum()
    assert changed > 10 and f"changed {changed} of 300 predictions" in done.err
    suspects = pd.read_csv(io.StringIO(done.out), index_col="id").loc[pd.read_csv("logits.csv").id]
    for name in ("confidence", "classifier_confidence"):
        np.testing.assert_allclose(suspects[name], out[name], rtol=1e-12)
    assert (suspects.prediction != suspects.classifier_prediction).sum() == changed


def test_each_file_is_reported_in_a_line_unless_quiet(cli):
    fit = [*FIT[:3], "--labels", "known.csv", *FIT[5:], *GRAPH[:2], "-c", "ts", "--out", "model.safetensors"]
    logits, labels, edges, split = cli(*fit).err.splitlines()
    assert re.search("logits.csv: 300 rows; ids in 'id'; used 'zebra', 'ant'.*; 4 classes", logits)
    assert re.search("known.csv: 160 rows.* used 'label'; classes 'zebra'.*; 140 nodes unlabelled", labels)
    assert "edges.csv" in edges and "100 nodes chosen" in split
    for command in (fit, [*APPLY, "--out", "out.csv"], ["evaluate", *FIT[1:5]]):
        assert "logits.csv" in cli(*command).err and cli(*command, "--quiet").err == ""


def test_one_wide_table_serves_every_option(cli, run):
    logits, features, labels, split = (
        pd.read_csv(f"{name}.csv", index_col="id") for name in ("logits", "features", "labels", "split")
    )
    parts = [logits.add_prefix("logit_"), features, labels.add_prefix("my "), split.add_prefix("my ")]
    pd.concat(parts, axis=1).to_parquet("wide.parquet")
    scores = ["--logits", "wide.parquet::logit_*", "--features", "wide.parquet", "--edges", "edges.csv"]
    others = ["--labels", "wide.parquet::my label", "--calibration", "wide.parquet::my split"]
    for fit, apply, out in (
        ([*FIT, *GRAPH[:4]], [*APPLY[2:], *GRAPH[:4]], "a"),
        (["fit", *scores, *others], scores, "b"),
    ):
        run(*fit, "-c", "gets:max_epochs=3", "--out", "model.safetensors")
        run(*APPLY[:2], *apply, "--out", f"{out}.npz")
    torch.testing.assert_close(load_inputs(probs="a.npz").probs, load_inputs(probs="b.npz").probs)
    assert "also an input" in cli(*APPLY[:2], *scores, "--out", "wide.parquet").err


def test_ids_that_safetensors_cannot_hold_are_refused_before_the_work(toy, cli, monkeypatch):
    fitted(toy, "ts").save("model.safetensors")
    monkeypatch.setattr("calkit.cli.output.writers.MOST_SAFETENSORS_TEXT", 1000)
    monkeypatch.setattr(calkit.Calibrator, "predict", lambda *_, **__: pytest.fail("it was applied"))
    result = cli(*APPLY, "--out", "out.safetensors")
    assert result.status == 2 and "no room for so many ids" in result.err


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npz", ".pt", ".safetensors"])
def test_every_output_can_be_evaluated(toy, run, suffix):
    run(*FIT, "-c", "ts", "--out", "model.safetensors")
    run(*APPLY, "--out", f"out{suffix}")
    others = ["--labels", "labels.csv", "--nodes", "split.csv", "--edges", "edges.csv", "--json"]
    probs = fitted(toy, "ts").predict_proba(None, toy.logits.double())
    expected = calkit.evaluate(toy.labels, probs=probs, nodes=toy.test, graph=toy.graph)
    assert json.loads(run("evaluate", "--probs", f"out{suffix}", *others)) == pytest.approx(
        expected, abs=1e-5
    )


def test_an_array_is_written_in_the_order_of_its_ids(toy, run):
    fitted(toy, "ts").save("model.safetensors")
    Path("logits.csv").write_text("id,a,b,c,d\n1,0.5,0,0,0\n0,0,0,0,0.5\n")
    run(*APPLY, "--out", "out.npy")
    assert np.load("out.npy").argmax(1).tolist() == [3, 0]


def test_text_stays_text_in_a_spreadsheet(toy, run):
    ids = ["=1+1", "@a", "-x", "'+y", 'say "hi", twice', "007"]
    pd.DataFrame(np.eye(4)[[3] * 6] / 2, pd.Index(ids, name="id"), CLASSES).to_parquet("odd.parquet")
    run(*FIT, "-c", "ts", "--out", "model.safetensors")
    printed = run(
        "apply", "model.safetensors", "--logits", "odd.parquet", "--out", "out.csv", "--suspects", 9
    )
    for text in (printed, Path("out.csv").read_text()):
        assert not [cell for row in csv.reader(text.splitlines()) for cell in row if cell[0] in "=+-@"]
    assert (
        load_inputs(probs="out.csv").nodes.ids.to_pylist()
        == load_inputs(logits="odd.parquet").nodes.ids.to_pylist()
    )


def test_the_direction_of_edges_is_remembered(toy, run):
    np.savetxt("edges.csv", IDS[toy.edge_index.T[:300]], "%s", ",")
    run(*FIT, *GRAPH, "-c", "cagcn:max_epochs=5", "--directed", "--out", "model.safetensors")
    run(*APPLY, *GRAPH, "--out", "out.npz")
    graph = calkit.Graph(toy.edge_index[:, :300], 300, toy.features)
    expected = calkit.load("model.safetensors").predict_proba(graph, toy.logits)
    np.testing.assert_allclose(load_inputs(probs="out.npz").probs, expected, atol=1e-5)


@pytest.mark.parametrize("spec", ["vs", "evidence"])
def test_several_labels_per_item(toy, run, spec):
    labels = torch.eye(4)[toy.labels]
    labels[::7, 1] = -1
    pd.DataFrame(labels, IDS, CLASSES).iloc[:, ::-1].replace(-1, np.nan).to_csv("labels.csv")
    run(*FIT, "--multilabel", "-c", spec, "--out", "model.safetensors")
    run(*APPLY, "--out", "out.csv")
    scores = json.loads(
        run("evaluate", "--probs", "out.csv", "--labels", "labels.csv", "--multilabel", "--json")
    )
    model = calkit.calibrator(spec).fit(
        None, toy.logits, labels, calibration=toy.calibration, multilabel=True
    )
    expected = calkit.evaluate(labels, probs=model.predict_proba(None, toy.logits), multilabel=True)
    assert scores["nll"] == pytest.approx(expected["nll"], abs=1e-4)


def test_a_plugin_is_named_again_to_apply_its_calibrator(cli, run):
    Path("mine.py").write_text(
        "import calkit, torch\n"
        "class Halved(torch.nn.Module):\n"
        "    def forward(self, batch): return batch.logits / 2\n"
        "class Half(calkit.Calibrator):\n"
        "    needs_graph = False\n"
        "    def build(self, shapes): return Halved()\n"
        "    def solve(self, module, problem): pass\n"
        "@calkit.hookimpl\n"
        "def calkit_calibrators(): return {'half': Half}\n"
    )
    run(*FIT, "-p", "mine.py", "-c", "half", "--out", "model.safetensors")
    assert "-p" in cli(*APPLY, "--out", "out.csv").err
    run(*APPLY, "-p", "mine.py", "--backend", "portable", "--device", "cpu", "--out", "out.csv")
    expected = (load_inputs(logits="logits.csv").logits / 2).softmax(1)
    torch.testing.assert_close(load_inputs(probs="out.csv").probs, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*FIT, "--out", "labels.csv"], "also an input"),
        ([*APPLY, "--out", "link.csv"], "also an input"),
        ([*APPLY, "--out", "model.safetensors"], "also an input"),
        ([*APPLY, *GRAPH, "--out", "out.xlsx"], "extension"),
        ([*APPLY, *GRAPH], "--out"),
        ([*APPLY, "--features", "features.csv", "--out", "old.csv"], "--edges"),
        ([*APPLY, "--edges", "edges.csv", "--out", "old.csv"], "features"),
        ([*APPLY, *GRAPH, "--probs", "logits.csv", "--out", "old.csv"], "exactly one"),
        ([*FIT, "-c", "gets", "--out", "old.csv"], "--edges"),
        ([*FIT, "-c", "gets", "--multilabel", "--out", "old.csv"], "gets"),
        ([*FIT, "-c", "tss", "--out", "old.csv"], "'ts'"),
        ([*FIT, "--device", "abacus", "--out", "old.csv"], "abacus"),
        ([*FIT, "--edges", "absent.csv", "--out", "old.csv"], "absent.csv: No such file"),
        ([*FIT, "--edges", ".", "--out", "old.csv"], "directory"),
        ([*FIT, "-c", "ts", "--out", "old.csv/model"], "Cannot write"),
        (["evaluate", "--logits", "logits.csv", "--labels", "known.csv"], "'n160' has no label.*--nodes"),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_one_line_and_changes_no_file(toy, cli, arguments, cause):
    cli(*FIT, *GRAPH, "-c", "gets:max_epochs=1", "--out", "model.safetensors")
    Path("old.csv").write_text("kept")
    Path("link.csv").symlink_to("logits.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(*arguments)
    assert result.status == 2
    assert re.fullmatch(f"Error: .*{cause}.*\n", result.err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.slow
def test_apply_imports_only_what_it_needs(run):
    run(*FIT, *GRAPH, "--out", "model.safetensors")
    command = [sys.executable, "-X", "importtime", "-m", "calkit", *APPLY, *GRAPH, "--known", "known.csv"]
    log = subprocess.run([*command, "--out", "out.csv"], capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"pandas", "scipy", "matplotlib", "torch_geometric", "torch._dynamo", "sympy"}
