"""Graph-level and multi-label tasks and shifts, through the commands and the API."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import calkit
from calkit.experiment import Config, read_config, run_experiment
from calkit.shifts import parse_shift


@pytest.fixture
def molecules(tmp_path):
    """Chains of 1 to 20 carbons; the labels say whether oxygen and nitrogen are attached."""
    rows = [
        f"{'C' * (1 + row // 4)}{'O' * (row % 2)}{'N' * (row % 4 // 2)},{row % 2},"
        + (str(row % 4 // 2) if row % 7 else "")
        for row in range(80)
    ]
    (tmp_path / "chains.csv").write_text("\n".join(["smiles,oxygen,nitrogen", *rows]))
    return tmp_path / "chains.csv"


@pytest.mark.slow
@pytest.mark.pyg(layers=False)
def test_run_crosses_losses_calibrators_and_test_sets(cli, molecules, tmp_path):
    options = "--loss nll --loss maxent -c ts -c vs -c ets --shift size --shift edges:strength=0.5 --epochs 6"
    done = cli("run", "--dataset", molecules, *options.split(), "--runs", 1, "--out", tmp_path / "out")
    assert done.status == 0 and "mAP under shift" in done.out, done.err
    results = json.loads((tmp_path / "out/results.json").read_text())
    cells = {(row["loss"], row["calibrator"], row["shift"]) for row in results["rows"] if row["map"] > 0}
    assert len(cells) == 2 * 4 * 3 and len(results["curves"]) == 2 * 3
    assert "Learning curves" in (tmp_path / "out/report.html").read_text()


def test_a_node_calibrator_refuses_before_any_training(cli, molecules, tmp_path):
    done = cli("run", "--dataset", molecules, "-c", "ts", "-c", "gats", "--out", tmp_path / "out")
    assert done.status == 2 and "gats cannot" in done.err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.pyg(layers=False)
def test_the_shifted_graphs_affect_only_their_own_scores(graphs, monkeypatch):
    def nll_by_test_set(scale):
        other = replace(graphs, graph=graphs.graph.with_features(scale * graphs.graph.features))
        data = replace(graphs, other_resolution=other)
        monkeypatch.setattr(calkit.collections, "load_digits", lambda fine: data)
        config = Config(datasets=["digits"], losses=["maxent"], shifts=["resolution"], epochs=3, runs=1)
        return {
            row["shift"]: row["nll"] for row in run_experiment(config)["rows"] if row["calibrator"] == "ts"
        }

    same, flipped = nll_by_test_set(1), nll_by_test_set(-1)
    assert same["none"] == flipped["none"] == pytest.approx(same["resolution"], rel=1e-4)
    assert flipped["resolution"] > same["resolution"]


@pytest.mark.parametrize("name", ["ts", "vs", "ets"])
@pytest.mark.parametrize("multilabel", [False, True])
def test_fit_apply_and_evaluate_need_no_graph(cli, tmp_path, monkeypatch, name, multilabel):
    torch.manual_seed(0)
    truth = torch.randn(2000, 3)
    labels = truth.sigmoid().bernoulli().long() if multilabel else truth.softmax(1).multinomial(1)[:, 0]
    if multilabel:
        labels[::6, 1] = -1
    monkeypatch.chdir(tmp_path)
    arrays = {"z": 3 * truth, "y": labels, "fit": torch.arange(1000), "test": torch.arange(1000, 2000)}
    for stem, array in arrays.items():
        np.save(stem, array.numpy())
    commands = [
        f"fit --logits z.npy --labels y.npy --calibration fit.npy -c {name} --out model.safetensors",
        "evaluate --probs p.npy --labels y.npy --nodes test.npy --json",
    ]
    fit, evaluate = ([*command.split(), *["--multilabel"] * multilabel] for command in commands)
    assert (
        cli(*fit).status
        == cli("apply", "model.safetensors", "--logits", "z.npy", "--out", "p.npy").status
        == 0
    )
    scores = json.loads(cli(*evaluate).out)
    ideal = calkit.evaluate(labels, logits=truth, nodes=arrays["test"], multilabel=multilabel)
    assert scores["nll"] == pytest.approx(ideal["nll"], abs=0.01) and ("map" in scores) == multilabel


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs/shift").iterdir()), ids=lambda p: p.stem
)
def test_the_shipped_configs_compare_the_three_losses(path):
    config = read_config(path)
    assert config.losses == ["nll", "focal", "maxent"] and [parse_shift(spec) for spec in config.shifts]
