"""Formats other than text tables."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch

from calkit import InputError
from calkit.io import load_inputs

ARRAYS = {
    "logits": torch.tensor([[1.5, -0.25], [0.5, 2.25], [-1.5, 0.75], [0.125, 0.25]]),
    "labels": torch.tensor([0, 1, 1, -1]),
    "edges": torch.tensor([[0, 1, 3], [1, 2, 2]]),
    "features": torch.arange(1.5, 13).reshape(4, 3),
    "calibration": torch.tensor([True, False, True, False]),
    "train": torch.tensor([1]),
}
ADJACENCY = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1]]
SAVERS = {
    ".npy": lambda path, array: np.save(path, array.numpy()),
    ".npz": lambda path, array: np.savez_compressed(path, array.numpy()),
    ".pt": lambda path, array: torch.save(array, path),
    ".safetensors": lambda path, array: safetensors.torch.save_file({"tensor": array}, path),
    ".parquet": lambda path, array: pd.DataFrame(array.T if path.stem == "edges" else array).to_parquet(path),
}


def assert_is_the_example(data):
    assert data.logits.tolist() == ARRAYS["logits"].tolist()
    assert data.labels.tolist() == [0, 1, 1, -1]
    assert (data.calibration.tolist(), data.train.tolist()) == ([0, 2], [1])
    assert torch.equal(data.graph.features, ARRAYS["features"])
    assert data.graph.adjacency.to_dense().tolist() == ADJACENCY


@pytest.mark.parametrize("suffix", SAVERS)
def test_one_array_per_file(tmp_path, suffix):
    paths = {role: tmp_path / (role + suffix) for role in ARRAYS}
    for role, path in paths.items():
        SAVERS[suffix](path, ARRAYS[role])
    assert_is_the_example(load_inputs(**paths, directed=True))


def test_one_archive_with_the_names_of_pyg(tmp_path):
    keys = ("logits", "y", "edge_index", "x", "val_mask", "train_idx")
    torch.save(dict(zip(keys, ARRAYS.values(), strict=True)), tmp_path / "all.pt")
    assert_is_the_example(load_inputs(**dict.fromkeys(ARRAYS, tmp_path / "all.pt"), directed=True))


def test_an_archives_masks_follow_its_ids_and_its_lists_hold_them(tmp_path):
    sets = {"train_idx": ["c"], "val_mask": [True, False, False], "test_idx": ["a"]}
    np.savez(path := tmp_path / "all.npz", logits=np.ones((3, 2)), ids=["b", "c", "a"], **sets)
    data = load_inputs(**dict.fromkeys(("logits", "train", "calibration", "test"), path))
    assert (data.test.tolist(), data.calibration.tolist(), data.train.tolist()) == ([0], [1], [2])
    assert "'val_mask' of shape [3], with ids" in data.summary[2]


def test_sparse_matrices(tmp_path):
    scipy.sparse.save_npz(tmp_path / "edges.npz", scipy.sparse.csr_array(np.transpose(ADJACENCY)))
    torch.save(torch.eye(4, 90).to_sparse(), tmp_path / "x.pt")
    graph = load_inputs(edges=tmp_path / "edges.npz", features=tmp_path / "x.pt", directed=True).graph
    assert graph.adjacency.to_dense().tolist() == ADJACENCY
    assert torch.equal(graph.features.to_dense(), torch.eye(4, 90))


def test_a_dataset_file_serves_as_edges_features_and_labels(data_dir):
    data = load_inputs(**dict.fromkeys(("edges", "features", "labels"), data_dir / "cora.npz"))
    assert (data.graph.num_edges, data.graph.num_features, data.classes) == (10_556 + 2_708, 1_433, 7)


@pytest.mark.parametrize(
    "index", [pd.Index(["b", "a"]), pd.RangeIndex(9, 7, -1), pd.Index([5, 3], name="node")]
)
def test_parquet_with_an_index_and_lists(tmp_path, index):
    pd.DataFrame({"logits": [[0.5, 1.5], [2.5, 3.5]]}, index).to_parquet(tmp_path / "z.parquet")
    data = load_inputs(logits=tmp_path / "z.parquet")
    assert data.nodes.ids.to_pylist() == sorted(index)
    assert data.logits.tolist() == [[2.5, 3.5], [0.5, 1.5]]


FRAME = pd.DataFrame({"id": ["b", "a", "c"], "cat": [0.5, 1.5, -2.25], "dog": [2.5, 0.25, 1.0]})


def to_shards(frame, path, **options):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number, row in zip((2, 10, 11), range(3), strict=True):
        frame[row : row + 1].to_parquet(path / f"part-{number}.parquet", **options)


TABLES = {
    "records.json": lambda path: FRAME.to_json(path, orient="records"),
    "lines.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "pandas.json": lambda path: FRAME.set_index("id").to_json(path),
    "columns.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "by_id.json": lambda path: path.write_text(json.dumps(FRAME.set_index("id").T.to_dict("list"))),
    "book.xlsx": lambda path: FRAME.to_excel(path, startrow=2),
    "shards": lambda path: to_shards(FRAME, path),
    "graphstorm": lambda path: to_shards(
        pd.DataFrame({"pred": FRAME[["cat", "dog"]].values.tolist(), "nid": FRAME.id}), path, index=False
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_in_other_formats(tmp_path, name):
    TABLES[name](tmp_path / name)
    data = load_inputs(logits=tmp_path / name, features=tmp_path / name)
    assert [data.nodes.name(node) for node in data.row_order] == ["b", "a", "c"]
    assert data.logits.tolist() == data.graph.features.tolist() == [[1.5, 0.25], [0.5, 2.5], [-2.25, 1.0]]


def test_shards_keep_their_order_and_the_columns_in_their_folders_names(tmp_path):
    to_shards(FRAME[["cat", "dog"]], tmp_path / "plain", index=False)
    assert load_inputs(logits=tmp_path / "plain").logits[:, 0].tolist() == FRAME.cat.tolist()
    FRAME.assign(split=["val", "train", "val"]).to_parquet(tmp_path / "hive", partition_cols=["split"])
    assert load_inputs(logits=tmp_path / "hive", calibration=tmp_path / "hive").calibration.tolist() == [1, 2]
    FRAME.to_parquet(tmp_path / "plain" / "other.parquet")
    with pytest.raises(InputError, match="same columns"):
        load_inputs(logits=tmp_path / "plain")


def test_json_of_edges_labels_sets_and_bags_of_features(load):
    files = {"edges": "[[7, 8], [8, 9]]", "labels": '{"9": "b", "7": "a", "8": null}', "train": "[9, 7]"}
    data = load(".json", **files, features='{"8": [0, 2], "7": [], "9": [1]}', directed=True)
    assert (data.labels.tolist(), data.train.tolist(), data.graph.num_edges) == ([0, -1, 1], [0, 2], 5)
    assert dense(data.graph.features) == [[0, 0, 0], [1, 0, 1], [0, 1, 0]]
    later = load(".json", features='{"1": [0], "2": []}', fitted=data.layout)
    assert dense(later.graph.features) == [[1, 0, 0], [0, 0, 0]]


def dense(features):
    return features.to_dense().tolist()


@pytest.mark.parametrize("text", ["", "{}", "[]", "3", '{"a": [1], "a": [2]}', '[{"a": 1}, 2]', '{"a": [.5'])
def test_json_that_forms_no_table(load, text):
    with pytest.raises(InputError, match=r"logits\.json: "):
        load(".json", logits=text)


def test_matrix_market(tmp_path):
    scipy.io.mmwrite(tmp_path / "edges.mtx", scipy.sparse.coo_array(np.transpose(ADJACENCY)))
    scipy.io.mmwrite(tmp_path / "x.mtx", ARRAYS["features"].numpy())
    graph = load_inputs(edges=tmp_path / "edges.mtx", features=tmp_path / "x.mtx", directed=True).graph
    assert (graph.adjacency.to_dense().tolist(), dense(graph.features)) == (
        ADJACENCY,
        ARRAYS["features"].tolist(),
    )


def test_one_of_several_sheets_or_arrays_is_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        FRAME.to_excel(book, sheet_name="all")
        FRAME[:2].to_excel(book, sheet_name="some")
    np.savez(tmp_path / "z.npz", all=np.ones((3, 2)), some=np.ones((2, 2)))
    for name, setting in (("book.xlsx", "sheet=some"), ("z.npz", "some")):
        with pytest.raises(InputError, match=r"'all', 'some'.*FILE::"):
            load_inputs(logits=tmp_path / name)
        assert len(load_inputs(logits=f"{tmp_path / name}::{setting}").nodes) == 2


@pytest.mark.parametrize(("dtype", "first"), [(np.float64, 2**60), (np.float32, 2**25)])
def test_ids_that_floats_have_rounded_are_refused(tmp_path, dtype, first):
    ends = (first + np.array([[0, 1], [1, 256], [256, 0]])).astype(dtype)
    np.save(tmp_path / "edges.npy", ends)
    np.savetxt(tmp_path / "edges.csv", ends)
    for name in ("edges.npy", "edges.csv")[: 1 + (dtype == np.float64)]:
        with pytest.raises(InputError, match="stored as a float"):
            load_inputs(edges=tmp_path / name)


class Marker:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("suffix", "save", "way_out"),
    [
        (".pt", torch.save, "torch.save"),
        (".npy", lambda value, path: np.save(path, np.array([value])), "np.save"),
        (".npz", lambda value, path: np.savez(path, logits=np.array([value])), "np.save"),
        (".pkl", lambda value, path: path.write_bytes(pickle.dumps(value)), "Export"),
    ],
)
def test_nothing_is_unpickled(tmp_path, suffix, save, way_out):
    save(Marker(tmp_path / "ran"), tmp_path / f"z{suffix}")
    with pytest.raises(InputError, match=way_out):
        load_inputs(logits=tmp_path / f"z{suffix}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", SAVERS)
def test_damaged_and_missing_files(tmp_path, suffix):
    path = tmp_path / f"z{suffix}"
    with pytest.raises(InputError, match="No such file"):
        load_inputs(logits=path)
    SAVERS[suffix](path, ARRAYS["logits"])
    whole = path.read_bytes()
    for size in (0, 5, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"z{suffix}: "):
            load_inputs(logits=path)


def test_a_huge_declared_size_is_not_allocated(tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(10**12, 2)))
    for role in ("features", "logits", "labels", "edges"):
        with pytest.raises(InputError):
            load_inputs(**{role: tmp_path / "x.npz"})
