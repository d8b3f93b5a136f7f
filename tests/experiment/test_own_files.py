import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

import calkit
from calkit.data.splits import complete_split


@pytest.fixture
def files(toy, tmp_path):
    """The flags that pass the named arrays of the toy graph as files."""
    arrays = vars(toy) | {"edges": toy.edge_index, "probs": toy.logits.softmax(1)}

    def flags(*roles, **others):
        for role, array in ({role: arrays[role] for role in roles} | others).items():
            np.save(tmp_path / f"{role}.npy", array)
            yield from (f"--{role}", tmp_path / f"{role}.npy")

    return flags


@pytest.mark.parametrize("scores", ["logits", "probs"])
def test_own_logits_and_split_give_what_the_api_gives(run, files, toy, scores):
    result = run(*files("labels", scores, "train", "calibration", "test"), "-c", "ts")
    model = calkit.calibrator("ts").fit(None, toy.logits, toy.labels, calibration=toy.calibration)
    expected = log_loss(
        toy.labels[toy.test], model.predict(None, toy.logits).logits[toy.test].double().softmax(1)
    )
    assert result.done == ["uncalibrated", "ts"] and "Warning" not in result.err
    assert (
        result.rows[1]["nll"] == pytest.approx(expected, rel=1e-5) and result.rows[1]["classifier"] == "given"
    )


def test_drawn_nodes_avoid_the_training_nodes_or_there_is_a_warning(run, files, toy):
    logits = toy.logits.clone()
    logits[toy.train] = 50 * (1 - torch.eye(4)[toy.labels[toy.train]])
    careful = run(*files("labels", "train", logits=logits))
    assert max(row["nll"] for row in careful.rows) < 1.5 and "Warning" not in careful.err
    assert "Without --train" in run(*files("labels", logits=logits)).err


def test_a_graph_in_files_scores_as_the_same_graph_in_npz(run, run_toy, files):
    own = run(*files("edges", "features", "labels"), "--epochs", 20, "--runs", 1, "-c", "ts")
    assert own.rows[1]["nll"] == pytest.approx(run_toy("-c", "ts").rows[1]["nll"])


def test_the_name_of_a_file_changes_nothing(run, write_graph, files, tmp_path):
    own, options = list(files("edges", "features", "labels")), ["--epochs", 5, "--runs", 1, "-c", "ts"]
    renamed = [own[0], shutil.copy(own[1], tmp_path / "cora.npy"), *own[2:]]
    sources = own, renamed, ["--dataset", write_graph()], ["--dataset", write_graph("cora")]
    first, *others = (run(*data, *options, out=str(i)).rows[0]["nll"] for i, data in enumerate(sources))
    assert others == pytest.approx([first] * 3)


@pytest.mark.parametrize("in_config", [False, True])
def test_several_logits_are_compared_under_their_own_names(run, files, toy, tmp_path, in_config):
    others = list(files("labels", "train", "calibration", "test"))
    np.savez(tmp_path / "models.npz", soft=toy.logits / 2, sharp=toy.logits * 3)
    np.save(tmp_path / "gcn.npy", toy.logits)
    names = ["gcn.npy", "models.npz::soft", "models.npz::sharp,name=mine"]
    (tmp_path / "job.toml").write_text(f"[files]\nlogits = {names}")
    flags = [part for name in names for part in ("--logits", tmp_path / name)]
    result = run(*others, *(["--config", tmp_path / "job.toml"] if in_config else flags))
    scores = {row["classifier"]: row["nll"] for row in result.rows if row["calibrator"] == "uncalibrated"}
    expected = {
        name: log_loss(toy.labels[toy.test], (scale * toy.logits[toy.test].double()).softmax(1))
        for name, scale in (("gcn", 1), ("models", 0.5), ("mine", 3))
    }
    assert scores == pytest.approx(expected, rel=1e-5) and result.err.count("Read logits") == 3


def test_logits_of_other_nodes_or_under_one_name_are_not_compared(run, files, toy, tmp_path):
    np.save(tmp_path / "short.npy", toy.logits[1:])
    given = list(files("labels", "train", "logits"))
    assert "must be the same" in run(*given, "--logits", tmp_path / "short.npy").err
    assert "name=NAME" in run(*given, *given[-2:]).err


def test_own_logits_on_a_dataset_with_its_published_split(run, write_graph, files, toy):
    parts = {"train": toy.train, "val": toy.calibration, "test": toy.test}
    path = write_graph(**{f"{name}_masks": np.isin(np.arange(300), nodes) for name, nodes in parts.items()})
    rows = run("--dataset", path, *files("logits"), "--split", "published", "-c", "gets:max_epochs=2").rows
    expected = log_loss(toy.labels[toy.test], toy.logits[toy.test].double().softmax(1))
    assert len(rows) == 2 and rows[0]["nll"] == pytest.approx(expected, rel=1e-5)
    assert "299 rows" in run("--dataset", path, *files(logits=toy.logits[1:])).err


def test_several_labels_per_node(run, files, toy):
    labels = torch.eye(4, dtype=torch.long)[toy.labels]
    labels[::7, 0] = -1
    arguments = "--multilabel", "--runs", 1, "--epochs", 30
    given = run(*files("logits", "train", labels=labels), "--multilabel").rows
    trained = run(*files("edges", "features", labels=labels), *arguments).rows
    assert given[1]["nll"] != given[0]["nll"] and given[0]["map"] > 0.5 and trained[1]["map"] > 0.5


@pytest.mark.parametrize(
    ("roles", "extra", "message"),
    [
        (["edges"], [], "--labels"),
        (["labels"], [], "--edges"),
        (["labels", "logits"], ["-c", "gets"], "--edges"),
        (["labels", "logits", "edges"], ["--shift", "edges"], "leave the logits out"),
        (["labels", "logits"], ["--loss", "focal"], "leave the logits out"),
        (["labels", "edges"], ["--dataset", "generated"], "leave --dataset out"),
    ],
)
def test_files_that_do_not_add_up(run, files, roles, extra, message):
    result = run(*files(*roles), *extra)
    assert result.status == 2 and message in result.err


def test_overlapping_parts_are_counted(run, files, toy):
    assert "overlap in 60" in run(*files("labels", "logits", "train", test=toy.train)).err


def test_an_input_is_never_overwritten(run, files, toy, tmp_path):
    (tmp_path / "out").mkdir()
    labels, text = tmp_path / "out" / "runs.csv", "label\n" + "\n".join(map(str, toy.labels.tolist()))
    labels.write_text(text)
    assert "also an input" in run(*files("logits"), "--labels", labels).err and labels.read_text() == text


def test_published_csv_files_work_as_they_are(run, data_dir):
    folder = data_dir / "raw" / "airports_usa"
    arguments = "--edges", folder / "usa-airports.edgelist", "--labels", folder / "labels-usa-airports.txt"
    assert run(*arguments, "--runs", 1, "-c", "ts").rows[0]["accuracy"] > 0.4


@given(st.sets(st.sampled_from(["train", "calibration", "test"]), min_size=1), st.integers(0, 99))
def test_a_completed_split_keeps_what_was_given_and_uses_every_other_label(names, seed):
    labels = torch.arange(200) % 5 - 1
    chosen = dict(zip(sorted(names), (labels >= 0).nonzero()[:30, 0].split(10), strict=False))
    split = complete_split(labels, chosen, seed)._asdict()
    used = torch.cat(list(split.values()))
    assert all(split[name].equal(nodes) for name, nodes in chosen.items()) and (labels[used] >= 0).all()
    assert len(used.unique()) == len(used) == (30 if len(names) == 3 else 160)
