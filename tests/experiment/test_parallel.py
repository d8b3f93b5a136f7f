import socket

import pytest

pytestmark = pytest.mark.slow
ARGUMENTS = "-c", "ts", "-c", "gets:max_epochs=5", "-c", "fixed", "-c", "broken", "--runs", 2


def assert_same_scores(result, expected):
    assert result.results["failures"] == expected.results["failures"] and len(result.results["failures"]) == 2
    assert len(result.rows) == 8
    for row, other in zip(result.rows, expected.rows, strict=True):
        assert row["calibrator"] == other["calibrator"]
        keys = ("run", "nll", "ece", "accuracy")
        assert [row[key] for key in keys] == pytest.approx([other[key] for key in keys], rel=1e-4)


@pytest.fixture
def plugins(write_plugin):
    return "-p", write_plugin(), "-p", write_plugin("broken", solve="raise RuntimeError('no')")


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, memory_limit=0, **options) as local:
        yield local.scheduler_address


def test_jobs_give_the_same_scores(run_toy, plugins):
    assert_same_scores(
        run_toy(*plugins, *ARGUMENTS, "--jobs", 2), run_toy(*plugins, *ARGUMENTS, out="serial")
    )
    assert run_toy(*plugins, *ARGUMENTS).done == ["broken failed"] * 2


def test_a_cluster_needs_none_of_the_local_files(run_toy, plugins, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers stay where they are, so relative paths mean nothing to them
    monkeypatch.syspath_prepend(tmp_path)
    local = "-p", "fixed_plugin.py", "-p", "broken_plugin"
    assert_same_scores(
        run_toy(*local, *ARGUMENTS, "--scheduler", cluster), run_toy(*local, *ARGUMENTS, out="serial")
    )
    assert run_toy(*local, *ARGUMENTS).done == ["broken failed"] * 2


def test_a_cluster_gets_the_edited_plugin(run_toy, write_plugin, cluster):
    rows = [
        run_toy("-p", write_plugin(factor=f), "-c", "fixed", "--scheduler", cluster).rows for f in (1, -1)
    ]
    assert [pair[1]["changed"] for pair in rows] == [0, 1]


def test_workers_with_another_calkit_are_refused(run_toy, cluster, monkeypatch):
    monkeypatch.setattr("calkit.experiment.dask.code_digest", lambda: "another")
    result = run_toy("--scheduler", cluster)
    assert result.status == 2 and "same version" in result.err


def test_an_absent_scheduler_is_one_message(run_toy):
    dask = pytest.importorskip("dask")
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "300ms"}):
        closed.bind(("127.0.0.1", 0))
        result = run_toy("--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert result.status == 2 and "Cannot reach" in result.err
