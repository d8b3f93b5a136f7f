import json

import numpy as np
import pytest
import scipy.sparse

PLUGIN = """
import time
from pathlib import Path

import torch

import calkit


class Scale(torch.nn.Module):
    def forward(self, batch):
        return batch.logits * {factor}


class Fixed(calkit.Calibrator):
    "Multiplies the logits by a constant."

    needs_graph = False

    def build(self, shapes):
        return Scale()

    def solve(self, module, problem):
        {solve}


@calkit.hookimpl
def calkit_calibrators():
    return {{"{name}": Fixed}}
"""


@pytest.fixture
def write_plugin(tmp_path):
    def write(name="fixed", factor=2, solve="pass"):
        path = tmp_path / f"{name}_plugin.py"
        path.write_text(PLUGIN.format(name=name, factor=factor, solve=solve))
        return path

    return write


@pytest.fixture
def write_graph(tmp_path, toy):
    def write(name="toy", **changes):
        adjacency = scipy.sparse.csr_array((np.ones(toy.edge_index.shape[1]), tuple(toy.edge_index.numpy())))
        adjacency.resize(300, 300)
        adjacency.data[:] = 1  # SciPy adds up repeated edges, and the sums would be weights
        arrays = {f"adj_{part}": getattr(adjacency, part) for part in ("data", "indices", "indptr", "shape")}
        arrays |= {"attr_matrix": toy.features.numpy(), "labels": toy.labels.numpy()} | changes
        path = tmp_path / f"{name}.npz"
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
        return path

    return write


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """`calkit run` without the report's figures. The result also has `results`, and the steps `done`."""
    monkeypatch.setattr("calkit.report.export.render_page", lambda *_: "")

    def call(*arguments, out="out"):
        result = cli("run", "--device", "cpu", *arguments, "--out", tmp_path / out)
        file = tmp_path / out / "results.json"
        result.results = json.loads(file.read_text()) if result.status < 2 else None
        result.rows = result.results and result.results["rows"]
        result.done = [line.rsplit(": ", 1)[1] for line in result.err.splitlines() if line.startswith("[")]
        return result

    return call


@pytest.fixture
def run_toy(run, write_graph):
    path = write_graph()
    return lambda *arguments, **out: run("--dataset", path, "--epochs", 20, "--runs", 1, *arguments, **out)
