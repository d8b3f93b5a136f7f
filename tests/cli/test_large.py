"""`fit` and `apply` by blocks and on a cluster, against the same commands in memory."""

import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calkit.cli.large import as_bytes
from calkit.errors import InputError

NODES, CLASSES = 1500, ("cat", "dog", "fox")
GRAPH = ("--logits", "scores", "--features", "nodes::x*", "--edges", "edges", "--train", "nodes")
FIT = ("fit", *GRAPH, "--labels", "nodes", "--calibration", "nodes", "--no-check")
SMALL = ("--memory", "3MB")


def shard(name, columns, order):
    Path(name).mkdir(exist_ok=True)
    for number, rows in enumerate(np.array_split(order, 3)):
        pq.write_table(pa.table(columns).take(rows), f"{name}/part-{number}.parquet")


def write_shards(text_ids=True, weighted=False, sparse=False):
    draws = np.random.default_rng(0)
    labels, ids = draws.integers(3, size=NODES), draws.permutation(NODES) * 7 + 3
    ids = np.char.add("né", ids.astype(str)) if text_ids else ids
    logits = 3 * (draws.normal(size=(NODES, 3)) + np.eye(3)[labels])
    shard("scores", {"id": ids} | dict(zip(CLASSES, logits.T, strict=True)), draws.permutation(NODES))
    features = (draws.normal(size=(NODES, 6)) + np.eye(3, 6)[labels]).astype("f4")
    split = draws.choice(["train", "val", "test"], NODES, p=[0.2, 0.3, 0.5])
    named = pa.array(np.array(CLASSES)[labels], mask=split == "test")
    lists = list(features * (features > 0.8) if sparse else features)
    shard("nodes", {"id": ids, "x": lists, "label": named, "split": split}, draws.permutation(NODES))
    ends = draws.integers(NODES, size=(2, 12 * NODES))
    ends = ends[:, (labels[ends[0]] == labels[ends[1]]) | (draws.random(ends.shape[1]) < 0.2)]
    weights = {"weight": draws.exponential(size=ends.shape[1])} if weighted else {}
    shard("edges", {"source": ids[ends[0]], "target": ids[ends[1]]} | weights, np.arange(ends.shape[1]))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calibrated(cli):
    """Fits and applies with these options, and gives the table."""

    def run(*both, fit=()):
        done = [cli(*FIT, *fit, *both, "--out", "model")]
        done += [cli("apply", "model", *GRAPH, "--known", "nodes", *both, "--out", "out.parquet")]
        assert [each.status for each in done] == [0, 0], done[0].err + done[1].err
        assert all(("by blocks" in each.err) == bool({"--memory", "--scheduler"} & {*both}) for each in done)
        assert not list(Path().glob(".calkit-spill*"))
        return pq.read_table("out.parquet")

    return run


def assert_same(found, expected):
    assert found.schema == expected.schema
    for name in expected.column_names:
        if pa.types.is_floating(expected[name].type):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
        else:
            assert found[name].equals(expected[name]), name


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shards", "fit", "both"),
    [
        ({}, (), ()),
        slow({"weighted": True, "text_ids": False}, ("--rule", "sets:score=daps,by=degree"), ("--directed",)),
        slow({"sparse": True}, ("--rule", "abstain:max_error=0.2"), ()),
        ({"text_ids": False}, ("-c", "vs"), ()),
        slow({}, ("-c", "gats:max_epochs=3"), ()),
    ],
)
def test_blocks_give_what_memory_gives(calibrated, shards, fit, both):
    write_shards(**shards)
    assert_same(calibrated(*both, *SMALL, fit=fit), calibrated(*both, fit=fit))


@pytest.mark.slow
def test_a_job_that_was_cut_short_resumes_unless_a_file_has_changed(cli, calibrated, monkeypatch):
    write_shards()
    expected = calibrated()
    apply = ("apply", "model", *GRAPH, "--known", "nodes", *SMALL, "--spill", "room", "--out", "out.parquet")

    def cut_short():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("calkit.cli.output.writers.write_predictions", lambda *_: 1 / 0)
            cli(*apply)

    cut_short()
    with monkeypatch.context() as patch:
        patch.delattr("calkit_plugins.sources.catalog.Source._columns")
        patch.delattr("calkit.io.on_disk._joined")
        assert "reused" in cli(*apply).err
    assert_same(pq.read_table("out.parquet"), expected)
    cut_short()
    os.utime("edges/part-1.parquet")
    assert "reused" not in cli(*apply).err and not list(Path("room").iterdir())


@pytest.mark.slow
def test_a_cluster_gives_the_same_though_it_loses_a_worker(calibrated, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from calkit.experiment.block_cluster import BlockCluster

    write_shards()
    monkeypatch.setattr("calkit_plugins.sources.blocks.ENTRIES", 1)
    expected, result, calls = calibrated(), BlockCluster._result, []
    loopback = {"host": "127.0.0.1"} | dict.fromkeys(
        ["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0"
    )
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **loopback) as local:

        def losing_one(self, future):
            calls.append(future.key)
            if len(calls) == 10:
                os.kill(local.workers[0].pid, signal.SIGKILL)
            return result(self, future)

        monkeypatch.setattr(BlockCluster, "_result", losing_one)
        assert_same(calibrated("--scheduler", local.scheduler_address, *SMALL), expected)
    assert len(calls) > 100


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("edges", {"source": ["nobody"], "target": ["né3"]}, "the node 'nobody' is not among"),
        ("edges", {"source": [None], "target": ["né3"]}, "an empty cell"),
        ("scores", {"id": ["né3"], "cat": [1.5], "dog": [0.5], "fox": [0.1]}, "'né3' occurs 2 times"),
        (
            "scores",
            {"id": ["new"], "cat": [None], "dog": [0.5], "fox": [0.1]},
            "node 'new' has an empty cell",
        ),
        ("nodes", {"id": ["né3"], "x": [[1.0]], "label": ["cat"], "split": ["val"]}, "differ in length"),
    ],
)
def test_a_fault_in_the_last_shard_is_named_and_leaves_no_files(cli, name, columns, message):
    write_shards()
    pq.write_table(pa.table(columns), f"{name}/part-9.parquet")
    done = cli(*FIT, *SMALL, "--out", "model")
    assert done.status == 2 and message in done.err and not list(Path().glob(".calkit-spill*"))


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_results_are_written_in_blocks(cli, suffix, monkeypatch):
    write_shards()
    groups = ("--groups", "nodes::split")
    assert cli(*FIT, "-c", "ts", "--rule", "sets:by=group", *groups, "--out", "model").status == 0
    apply = ("apply", "model", *GRAPH, *groups, "--out")
    assert cli(*apply, f"whole.{suffix}").status == 0
    monkeypatch.setattr("calkit.spill.arrays._CHUNK", 3 * (NODES - 1))  # the last block has one row
    assert cli(*apply, f"blocks.{suffix}", *SMALL).status == 0
    assert Path(f"blocks.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def test_a_calibrator_that_needs_too_much_spills_by_itself(cli, monkeypatch):
    write_shards()
    monkeypatch.setattr("calkit.utils.memory.available_bytes", lambda _: 2e8)
    monkeypatch.setattr("calkit.Calibrator.memory_needed", lambda *_: 3e8)
    assert "by blocks" in cli(*FIT, "-c", "ts", "--out", "model").err


@pytest.mark.parametrize("option", [("--node-type", "paper"), ("--pairs", "edges")])
def test_types_and_pairs_are_refused(cli, option):
    write_shards()
    assert "must fit in memory" in cli(*FIT, *option, *SMALL, "--out", "model").err


def test_sizes():
    assert list(map(as_bytes, ["2GB", "1.5 gb", "512MiB", "3G"])) == [2e9, 1.5e9, 2**29, 3e9]
    for wrong in ("2", "0GB", "-1GB", "lots"):
        with pytest.raises(InputError, match="with a unit"):
            as_bytes(wrong)
