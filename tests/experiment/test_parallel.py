import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from calkit.experiment.executor import WORKER_DIED

pytestmark = pytest.mark.slow
ARGUMENTS = "-c", "ts", "-c", "gets:max_epochs=5", "-c", "fixed", "-c", "broken", "--runs", 2
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
WORKER_ON_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"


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
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, memory_limit=0, **LOOPBACK) as local:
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


@pytest.fixture
def killer(write_plugin):
    return "-p", write_plugin("killer", solve="import os; os.kill(os.getpid(), 9)"), "-c", "killer"


@pytest.fixture(params=["--jobs", "--scheduler"])
def parallel(request):
    return request.param, 2 if request.param == "--jobs" else request.getfixturevalue("cluster")


def test_a_dead_worker_costs_only_its_cell(run_toy, write_plugin, killer, parallel, tmp_path):
    log = tmp_path / "log"
    slow = write_plugin(solve=f"print('fit', file=open({str(log)!r}, 'a')); time.sleep(1)")
    result = run_toy("-p", slow, "-c", "fixed", *killer, "-c", "ts", "--runs", 2, *parallel)
    assert result.status == 1 and "Traceback" not in result.err
    failures = result.results["failures"]
    assert [(failure["calibrator"], "died" in failure["error"]) for failure in failures] == [
        ("killer", True)
    ] * 2
    assert [row["calibrator"] for row in result.rows] == ["uncalibrated", "fixed", "ts"] * 2
    assert log.read_text() == "fit\n" * 2


def test_a_worker_that_died_while_idle_costs_nothing(run_toy, write_plugin, tmp_path):
    plugin = write_plugin(solve=f"import os; Path({str(tmp_path / 'pid')!r}).write_text(str(os.getpid()))")
    arguments = "-p", plugin, "-c", "fixed", "--jobs", 2
    run_toy(*arguments)
    os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGKILL)
    while psutil.pid_exists(pid):
        time.sleep(0.05)
    assert run_toy(*arguments, out="again").status == 0


def test_a_cluster_that_loses_every_worker_still_gives_results(run_toy, killer, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("calkit.experiment.dask.WORKER_TIMEOUT", 1)
    with distributed.LocalCluster(n_workers=0, processes=True, **LOOPBACK) as local:
        assert "has no workers" in run_toy("--scheduler", local.scheduler_address).err
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address]
        with subprocess.Popen([*command, "--no-nanny", "--no-dashboard", *WORKER_ON_LOOPBACK]) as worker:
            try:
                local.wait_for_workers(1, timeout=60)
                result = run_toy("-c", "ts", *killer, "-c", "vs", "--scheduler", local.scheduler_address)
            finally:
                worker.kill()
    assert [row["calibrator"] for row in result.rows] == ["uncalibrated", "ts"]
    assert [failure["error"] for failure in result.results["failures"]] == [
        WORKER_DIED,
        "The Dask cluster has no workers left.",
    ]


def test_workers_cannot_both_claim_the_same_memory(run_toy, write_plugin, parallel, tmp_path):
    """Each fit claims 60% of what is free, and lasts until both have asked."""
    (asked := tmp_path / "asked").mkdir()
    solve = f"""import os; from calkit.utils import memory
        asked, cpu = Path({str(asked)!r}), torch.device("cpu")
        try: memory.require_memory(0.6 * memory.available_bytes(cpu), cpu, "Fitting")
        finally:
            (asked / str(os.getpid())).touch()
            for _ in range(600): time.sleep(0.1 * (len(os.listdir(asked)) < 2))"""
    result = run_toy("-p", write_plugin(solve=solve), "-c", "fixed", "--runs", 2, *parallel)
    (failure,) = result.results["failures"]
    assert "Other workers have claimed" in failure["error"]
