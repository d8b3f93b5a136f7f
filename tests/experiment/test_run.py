import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss

import calkit
from calkit.experiment import Config, run_experiment
from calkit.registry.catalog import REGISTERED

GETS = "gets:max_epochs=3"


def test_there_is_a_row_for_every_cell_of_the_grid(run_toy):
    grid = "--classifier", "gcn", "--classifier", "gin", "--loss", "nll", "--loss", "focal:gamma=2"
    result = run_toy(*grid, "-c", "ts", "-c", "ts", "--runs", 2)
    names = [tuple(row[key] for key in ("classifier", "loss", "run", "calibrator")) for row in result.rows]
    assert names == list(
        itertools.product(["gcn", "gin"], ["nll", "focal:gamma=2"], [0, 1], ["uncalibrated", "ts"])
    )
    assert len({row["nll"] for row in result.rows[::2]}) == 8 and result.done.count("training") == 8
    for row in result.rows:
        assert (
            row["dataset"] == "toy"
            and row["changed"] == 0
            and row["backend"].startswith(("native", "portable"))
        )
    assert all(row["fit_seconds"] > 0 and row["peak_memory_mb"] > 10 for row in result.rows[1::2])
    assert "focal" in result.out and result.results["plugins"] == calkit.Registry().provenance()


def test_scores_are_those_of_the_documented_split(run_toy, write_plugin, toy, tmp_path):
    rows = run_toy("--seed", 5, "-p", write_plugin(factor=-1), "-c", "fixed").rows
    (logits,) = load_file(next((tmp_path / "out" / "cells").glob("*.safetensors"))).values()
    test = np.random.default_rng(5).permutation(300)[90:]
    for row, factor in zip(rows, (1, -1), strict=True):
        assert row["nll"] == pytest.approx(
            log_loss(toy.labels[test], (factor * logits[test].double()).softmax(1))
        )
    assert [row["changed"] for row in rows] == [0, 1]


def test_test_labels_reach_neither_classifier_nor_calibrator(run, write_graph, toy, tmp_path):
    labels = toy.labels.numpy().copy()
    test = np.random.default_rng(0).permutation(300)[90:]
    labels[test] = (labels[test] + 1) % 4
    confidences = []
    for path in write_graph(), write_graph("other", labels=labels):
        rows = run("--dataset", path, "--epochs", 20, "--runs", 1, "-c", GETS).rows
        confidences.append([row["diagnostics"]["reliability"]["probability"] for row in rows])
    assert confidences[0] == confidences[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-c", "getz"], "Did you mean 'gets'"),
        (["-c", "gets:hiden=3"], "Did you mean 'hidden'"),
        (["-c", "gets:hidden=0"], "hidden"),
        (["--loss", "focl"], "Did you mean 'focal'"),
        (["--loss", "focal:gama=1"], "Did you mean 'gamma'"),
        (["--classifier", "gcnn"], "Did you mean 'gcn'"),
        (["--dataset", "generatd"], "Did you mean 'generated'"),
        (["--expert", "nobody"], "nobody"),
        (["-c", "ts", "--gate", "uniform"], "applies to none"),
        (["--shift", "edge"], "Did you mean 'edges'"),
        (["--shift", "size"], "set of graphs"),
        (["--split", "published"], "no published split"),
        (["--protocol", "papr"], "Did you mean 'paper'"),
        (["--runs", 0], "runs"),
        (["--seed", -1], "seed"),
        (["--device", "abacus"], "abacus"),
        (["--jobs", 2, "--scheduler", "unused"], "either"),
        (["--multilabel"], "--labels"),
    ],
)
def test_a_mistake_is_refused_before_any_training(run_toy, tmp_path, arguments, message):
    result = run_toy(*arguments)
    assert result.status == 2 and message in result.err and not result.done
    assert not list(tmp_path.glob("out/**/*.json"))


@pytest.mark.parametrize("failure", ["raise RuntimeError('out of tea')", "raise SystemExit('out of tea')"])
def test_a_failing_plugin_costs_only_its_own_cells(run_toy, write_plugin, failure):
    arguments = "-c", "fixed", "-c", "ts", "--runs", 2
    broken = run_toy("-p", write_plugin(solve=failure), *arguments)
    assert (
        broken.status == 1 and "out of tea (fixed_plugin.py, line" in broken.results["failures"][0]["error"]
    )
    assert [row["calibrator"] for row in broken.rows] == ["uncalibrated", "ts"] * 2
    assert [(failure["calibrator"], failure["run"]) for failure in broken.results["failures"]] == [
        ("fixed", 0),
        ("fixed", 1),
    ]
    mended = run_toy("-p", write_plugin(), *arguments)
    assert mended.status == 0 and mended.done == ["fixed", "fixed"]


def test_a_failing_training_costs_only_its_own_cells(run_toy, tmp_path):
    (tmp_path / "sour.py").write_text(
        "import calkit, torch\n"
        "class Sour(torch.nn.Module):\n"
        "    def forward(self, logits, labels): return 1 / 0\n"
        "@calkit.hookimpl\n"
        "def calkit_losses(): return {'sour': Sour}\n"
    )
    result = run_toy("-p", tmp_path / "sour.py", "--loss", "sour", "--loss", "nll", "-c", "ts")
    assert result.status == 1 and [row["loss"] for row in result.rows] == ["nll", "nll"]
    assert "ZeroDivisionError" in result.results["failures"][0]["error"]


def test_expert_and_gate_join_the_mixtures_only(run_toy, tmp_path):
    (tmp_path / "flat.py").write_text(
        "import calkit, torch\n"
        "class Flat(torch.nn.Module):\n"
        "    def __init__(self, shapes):\n"
        "        super().__init__()\n"
        "        self.layer = torch.nn.Linear(shapes.classes, shapes.outputs)\n"
        "    def forward(self, batch): return self.layer(batch.logits)\n"
        "@calkit.hookimpl\n"
        "def calkit_experts(): return {'flat': Flat}\n"
    )
    rows = run_toy(
        "-p", tmp_path / "flat.py", "--expert", "flat", "--gate", "uniform", "-c", "ts", "-c", GETS
    ).rows
    experts = rows[2]["diagnostics"]["experts"]
    assert rows[2]["calibrator"] == GETS and experts["names"][-1] == "flat"
    np.testing.assert_allclose(experts["gate_weights"], 1 / len(experts["names"]), atol=1e-3)


def test_the_paper_protocol_picks_presets_and_the_single_split(run, write_graph, toy, tmp_path, monkeypatch):
    monkeypatch.setenv("CALKIT_DATA", str(write_graph("pubmed").parent))
    path = "pubmed"
    rows = run(
        "--dataset", path, "--protocol", "paper", "--epochs", 20, "--runs", 1, "--seed", 3, "-c", GETS
    ).rows
    (logits,) = load_file(next((tmp_path / "out" / "cells").glob("*.safetensors"))).values()
    graph, split = calkit.data.load_dataset(path, "paper").graph, calkit.data.paper_split(toy.labels)
    model = calkit.calibrator(GETS, preset="paper/pubmed", seed=3)
    model.fit(graph, logits, toy.labels, calibration=split.calibration, train=split.train)
    expected = calkit.evaluate(toy.labels, probs=model.predict_proba(graph, logits), nodes=split.test)
    assert rows[1]["nll"] == pytest.approx(expected["nll"], rel=1e-5)


def test_shifts_add_test_sets_and_curves(run_toy):
    result = run_toy("--shift", "degree", "--shift", "edges:strength=[0,0.9]", "-c", "gats:max_epochs=3")
    nll = {row["shift"]: row["nll"] for row in result.rows if row["calibrator"] != "uncalibrated"}
    assert list(nll) == ["none", "degree", "edges 0", "edges 0.9"]
    assert (
        nll["edges 0"] == pytest.approx(nll["none"], rel=1e-5)
        and len({round(v, 3) for v in nll.values()}) == 3
    )
    for curve in result.results["curves"]:
        assert len(curve["epoch"]) == len(curve["nll"]) > 2 and curve["nll"][-1] < curve["nll"][0]


def test_watching_the_curves_does_not_change_the_training(run_toy):
    plain, watched = run_toy("-c", "ts"), run_toy("-c", "ts", "--shift", "noise:strength=0.5")
    assert plain.rows[0]["nll"] == watched.rows[0]["nll"] and "training" in watched.done


def test_files_of_one_name_stay_apart_and_features_are_optional(run, write_graph):
    paths = write_graph("a/toy"), write_graph("b/toy", attr_matrix=None)
    rows = run("--dataset", paths[0], "--dataset", paths[1], "--runs", 1, "--epochs", 20, "-c", GETS).rows
    assert [row["dataset"] for row in rows[::2]] == list(map(str, paths)) and rows[2]["accuracy"] > 0.4


@pytest.mark.pyg(layers=False)
def test_a_set_of_graphs_refuses_a_node_calibrator_and_serves_scaling(run, data_dir):
    arguments = "--dataset", data_dir / "raw" / "ENZYMES", "--runs", 1, "--epochs", 2
    refused = run(*arguments, "-c", "gets")
    assert refused.status == 2 and "graph" in refused.err and not refused.done
    rows = run(*arguments, "--shift", "size").rows
    assert {row["calibrator"] for row in rows} == {"uncalibrated", "ts", "evidence"}
    assert {row["shift"] for row in rows} == {"none", "size"} and "ece_degree" not in rows[0]


def test_from_python_nothing_is_written_and_the_random_state_is_kept(write_graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, state = (
        Config(datasets=[str(write_graph())], calibrators=["ts"], runs=1, epochs=5),
        torch.get_rng_state(),
    )
    assert len(run_experiment(config)["rows"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["toy.npz"] and torch.get_rng_state().equal(state)


@pytest.mark.slow
def test_with_no_arguments_it_runs_on_a_generated_graph(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("run")
    assert result.status == 0 and "(generated)" in result.out
    rows = json.loads((tmp_path / "calkit-results" / "results.json").read_text())["rows"]
    nll = {
        name: np.mean([row["nll"] for row in rows if row["calibrator"] == name])
        for name in ("uncalibrated", "gets")
    }
    assert (
        nll["gets"] < nll["uncalibrated"]
        and "<img" in (tmp_path / "calkit-results" / "report.html").read_text()
    )


def test_a_plugin_that_cannot_be_made_costs_only_its_own_cells(run_toy, write_plugin):
    plugin = write_plugin(solve="pass\n\n    def validate(self):\n        raise KeyError('tea')")
    result = run_toy("-p", plugin, "-c", "fixed", "-c", "ts")
    assert result.status == 1 and result.done[-2:] == ["fixed failed", "ts"]


def test_a_plugin_that_overwrites_the_logits_spoils_no_other_cell(run_toy, write_plugin):
    plugin = write_plugin(solve="problem.context.logits.neg_()")
    rows = run_toy("-p", plugin, "-c", "fixed", "-c", "ts").rows
    assert rows[2]["accuracy"] == rows[0]["accuracy"] > 0.5


def test_a_registered_calibrator_runs_in_this_process_only(write_graph, write_plugin):
    config = Config(datasets=[str(write_graph())], calibrators=["fixed"], runs=1, epochs=5)
    try:
        calkit.register(write_plugin())
        assert run_experiment(config)["rows"][1]["calibrator"] == "fixed"
        with pytest.raises(calkit.InputError, match="other processes"):
            run_experiment(config, jobs=2)
    finally:
        REGISTERED.pop()


@pytest.mark.slow
def test_the_released_gin_learns_more_than_the_largest_class_on_computers(run, data_dir):
    arguments = "--classifier", "gin", "--protocol", "paper", "--runs", 1, "-c", "ts"
    assert run("--dataset", data_dir / "computers.npz", *arguments).rows[0]["accuracy"] > 0.5
