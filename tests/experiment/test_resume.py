import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest


def test_a_second_run_computes_only_what_is_new(run_toy):
    first = run_toy("-c", "ts")
    assert first.done == ["training", "uncalibrated", "ts"]
    again = run_toy("-c", "ts")
    assert again.done == [] and again.rows == first.rows and "3 of 3" in again.err
    assert run_toy("-c", "ts", "-c", "vs").done == ["vs"]
    assert run_toy("-c", "ts", "--runs", 2).done == ["training", "uncalibrated", "ts"]


@pytest.mark.parametrize(
    "change",
    [["--seed", 1], ["--epochs", 21], ["--protocol", "paper"], ["--loss", "brier"], ["--classifier", "gin"]],
)
def test_other_settings_train_again(run_toy, change):
    before, after = run_toy("-c", "ts"), run_toy("-c", "ts", *change)
    assert after.done == before.done


def test_other_options_fit_again_on_the_same_logits(run_toy):
    run_toy("-c", "gets:max_epochs=2")
    assert run_toy("-c", "gets:max_epochs=2", "--gate", "softmax").done == ["gets:max_epochs=2"]


@pytest.mark.parametrize("array", ["labels", "attr_matrix", "adj_data"])
def test_changed_data_is_noticed(run_toy, write_graph, tmp_path, array):
    run_toy("-c", "ts")
    values = np.load(tmp_path / "toy.npz")[array]
    values[:9] = 0
    if array == "adj_data":
        values[:200] = 0  # an edge goes only when both of its directions do
    write_graph(**{array: values})
    assert run_toy("-c", "ts").done == ["training", "uncalibrated", "ts"]


def test_an_edited_plugin_redoes_its_own_cells_only(run_toy, write_plugin):
    before = run_toy("-p", write_plugin(factor=2), "-c", "ts", "-c", "fixed")
    after = run_toy("-p", write_plugin(factor=3), "-c", "ts", "-c", "fixed")
    assert after.done == ["fixed"] and after.rows[2]["nll"] != before.rows[2]["nll"]


def test_a_plugin_that_is_reached_through_another_counts(run_toy, write_plugin):
    outer = write_plugin("outer", solve="self.registry.calibrator('fixed')")
    run_toy("-p", outer, "-p", write_plugin(factor=2), "-c", "outer", "-c", "ts")
    assert run_toy("-p", outer, "-p", write_plugin(factor=3), "-c", "outer", "-c", "ts").done == ["outer"]


@pytest.mark.parametrize(("pattern", "redone"), [("*.json", 3), ("*.safetensors", 1)])
def test_a_damaged_cell_is_computed_again(run_toy, tmp_path, pattern, redone):
    before = run_toy("-c", "ts")
    for file in (tmp_path / "out" / "cells").glob(pattern):
        file.write_bytes(file.read_bytes()[:40])
    after = run_toy("-c", "ts")
    assert len(after.done) == redone and after.rows[1]["nll"] == before.rows[1]["nll"]


def test_warnings_outlive_the_process_that_raised_them(run_toy, write_plugin):
    plugin = write_plugin(solve="__import__('warnings').warn('thin ice')")
    assert all("toy, fixed: thin ice" in run_toy("-p", plugin, "-c", "fixed").err for _ in range(2))


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_stops_the_run_and_the_next_one_resumes(run_toy, write_plugin, tmp_path, jobs):
    busy = tmp_path / "busy"
    plugin = write_plugin(
        solve=f"Path({str(busy)!r}).exists() or (Path({str(busy)!r}).touch(), time.sleep(600))"
    )
    arguments = ["-p", plugin, "-c", "fixed", "--device", "cpu"]
    command = [
        sys.executable,
        "-m",
        "calkit",
        "run",
        "--dataset",
        tmp_path / "toy.npz",
        "--epochs",
        20,
        "--runs",
        1,
    ]
    command += [*arguments, "--jobs", jobs, "--out", tmp_path / "out"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background shell ignores it)
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        try:
            while not busy.exists() and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            message = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "resume" in message and "Traceback" not in message
    done = run_toy(*arguments).done
    assert "fixed" in done and "training" not in done


def test_a_library_installed_in_a_folder_is_not_the_plugins_source(
    run_toy, write_plugin, tmp_path, monkeypatch
):
    (tmp_path / "site" / "big_library-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "big_library-1.dist-info" / "METADATA").write_text("Name: big_library\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    plugin = write_plugin(solve="import big_library")
    for size, done in (1, ["training", "uncalibrated", "fixed"]), (2, []):
        (tmp_path / "site" / "big_library.py").write_text(f"SIZE = {size}")
        assert run_toy("-p", plugin, "-c", "fixed").done == done


def test_a_local_module_that_a_plugin_imports_counts(run_toy, write_plugin, tmp_path):
    plugin = write_plugin(solve="from tuning import FACTOR")
    for factor, done in (2, ["training", "uncalibrated", "fixed"]), (2, []), (3, ["fixed"]):
        (tmp_path / "tuning.py").write_text(f"FACTOR = {factor}")
        assert run_toy("-p", plugin, "-c", "fixed").done == done
