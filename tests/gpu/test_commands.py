"""The commands and the model wrapper, on a GPU."""

import json

import numpy as np
import pytest
import torch

import calkit

pytestmark = pytest.mark.gpu


def test_doctor_finds_the_kernels_and_the_gpu(cli):
    report = json.loads(cli("doctor", "--json").out)
    assert report["cuda_built"] and report["cuda_available"]
    assert (report["backend"], report["advice"]) == ("native-cuda", [])


@pytest.fixture
def rows(cli, tmp_path):
    def run(options):
        done = cli("run", "--runs", 1, *options.split(), "--out", tmp_path)
        assert done.status == 0, done.err
        found = json.loads((tmp_path / "results.json").read_text())["rows"]
        assert {row["backend"] for row in found} == {"native-cuda"}
        return found

    return run


def test_run_has_every_calibrator_improve_on_the_classifier_or_match_it(rows):
    names = [entry.name for entry in calkit.Registry().entries("calibrator")]
    nll = {
        row["calibrator"]: row["nll"] for row in rows("--device cuda " + " ".join(f"-c {n}" for n in names))
    }
    assert nll.keys() == {"uncalibrated", *names}
    assert max(nll.values()) < 1.1 * nll["uncalibrated"]


def test_run_takes_the_gpu_by_default_and_shifts_graphs_on_it(rows):
    found = rows("-c gets --loss maxent --epochs 5 --shift edges:strength=0.5 --shift noise:strength=0.5")
    assert len({row["shift"] for row in found}) == 3


def test_run_classifies_whole_graphs(rows):
    pytest.importorskip("sklearn")
    found = rows("--device cuda --dataset digits -c ts --epochs 3 --shift resolution")
    assert max(row["accuracy"] for row in found) > 0.2


def test_fit_on_the_gpu_and_apply_anywhere(cli, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("logits", "labels", "calibration", "edge_index", "features"):
        np.save(name, getattr(toy, name).numpy())
    inputs = "--logits logits.npy --edges edge_index.npy --features features.npy"
    commands = [f"fit {inputs} --labels labels.npy --calibration calibration.npy -c gets --out m.safetensors"]
    commands += [
        f"apply m.safetensors {inputs} --device {device} --out {device}.npy" for device in ("cuda", "cpu")
    ]
    for command in commands:
        done = cli(*command.split())
        assert done.status == 0, done.err
    np.testing.assert_allclose(np.load("cuda.npy"), np.load("cpu.npy"), atol=1e-4)


@pytest.mark.pyg
def test_a_pyg_model_on_the_gpu_is_calibrated_there(toy):
    from torch_geometric.data import Data
    from torch_geometric.nn import GCN

    nodes = torch.arange(300)
    masks = {"train_mask": torch.isin(nodes, toy.train), "val_mask": torch.isin(nodes, toy.calibration)}
    torch.manual_seed(0)
    data, model = Data(toy.features, toy.edge_index, y=toy.labels, **masks), GCN(10, 8, 2, 4)
    outputs = []
    for device in ("cpu", "cuda"):
        data = data.to(device)
        outputs.append(calkit.calibrate_model(model.to(device), data)(data.x, data.edge_index))
    torch.testing.assert_close(outputs[1].exp(), outputs[0].exp().to("cuda"), rtol=0, atol=0.01)
