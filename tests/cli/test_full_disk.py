"""A limit on the size of files stands in for a full disk: both refuse a write part of the way through."""

import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

resource = pytest.importorskip("resource")
INPUTS = "-c", "ts", "--logits", "z.npy", "--labels", "y.npy", "--calibration", "nodes.npy"
FIT = "fit", *INPUTS, "--out"
RUN = "run", *INPUTS, "--test", "test.npy", "--out", "out"


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(autouse=True)
def inputs(toy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for name, array in {"z": toy.logits, "y": toy.labels, "nodes": toy.calibration, "test": toy.test}.items():
        np.save(name, array)
    assert cli(*FIT, "model.safetensors").status == 0


def assert_one_message(result):
    assert result.status == 2 and "Traceback" not in result.err
    assert re.fullmatch(r"Error: Cannot write \S+: File too large\.", result.err.splitlines()[-1])


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize("suffix", ["model", "csv", "parquet", "npy", "npz", "pt", "safetensors"])
def test_fit_and_apply_keep_the_earlier_file(cli, suffix, share):
    out = "model.safetensors" if suffix == "model" else f"out.{suffix}"
    command = FIT if suffix == "model" else ["apply", "model.safetensors", "--logits", "z.npy", "--out"]
    assert cli(*command, out).status == 0
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with room_for(int(share * Path(out).stat().st_size)):
        result = cli(*command, out)
    assert_one_message(result)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("jobs", [1, 2])
def test_run_stops_and_can_be_repeated(cli, monkeypatch, jobs):
    monkeypatch.setattr("calkit.report.export.render_page", lambda *_: "")
    with room_for(100):
        result = cli(*RUN, "--jobs", jobs)
    assert_one_message(result)
    assert not [path for path in Path("out").rglob("*") if path.is_file()]
    assert cli(*RUN).status == 0


def test_run_keeps_its_results_when_only_the_report_does_not_fit(cli, monkeypatch):
    monkeypatch.setattr("calkit.report.export.render_page", lambda *_: " " * 2_000_000)
    with room_for(1_000_000):
        result = cli(*RUN)
    assert_one_message(result)
    assert Path("out/results.json").exists() and Path("out/summary.csv").exists()
