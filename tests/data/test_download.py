"""The real PyG and OGB loaders, pointed at local files in each published layout."""

import gzip
import pickle
import socket
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch

import calkit
from calkit.data import load_dataset
from calkit.data.download import SOURCES, import_ogb

EDGES = np.array([[0, 1, 2, 3, 4], [1, 2, 0, 4, 5]])
ADJACENCY = scipy.sparse.csr_array((np.ones(5), tuple(EDGES)), shape=(6, 6))
FEATURES = np.array([[3, 0, 1], [0, 2, 0], [1, 1, 0], [0, 0, 5], [2, 0, 2], [0, 4, 0]], dtype=np.float32)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise socket.gaierror("name resolution is switched off in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.delenv("CALKIT_DATA", raising=False)
    monkeypatch.setenv("CALKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


def dense(features):
    return (features if isinstance(features, torch.Tensor) else features.to_dense()).numpy()


def assert_is_the_miniature(dataset, features=FEATURES):
    expected = (ADJACENCY + ADJACENCY.T).toarray() + np.eye(6)
    np.testing.assert_array_equal(dataset.graph.adjacency.to_dense(), expected)
    np.testing.assert_allclose(dense(dataset.graph.features), features, rtol=1e-6)
    assert dataset.labels.tolist() == LABELS.tolist() and dataset.classes == 3


def test_every_paper_dataset_has_a_source():
    assert set(SOURCES) == set(calkit.PAPER_DATASETS)


def test_published_cora_equals_the_npz_file(data_dir, monkeypatch):
    monkeypatch.setattr("torch_geometric.datasets.Planetoid.url", str(data_dir / "raw" / "cora"))
    fetched, stored = load_dataset("cora"), load_dataset(data_dir / "cora.npz")
    assert torch.equal(fetched.graph.edge_index, stored.graph.edge_index)
    assert torch.equal(fetched.labels, stored.labels)
    assert torch.equal(fetched.masks["val"], stored.masks["val"])
    np.testing.assert_array_equal(dense(fetched.graph.features), dense(stored.graph.features))


@pytest.mark.parametrize("name", ["citeseer", "pubmed"])
def test_planetoid_layout(name, site, monkeypatch):
    # PyG takes the 500 nodes after the training nodes for validation, so the file cannot be smaller.
    features, one_hot = np.tile(FEATURES, (86, 1)), np.eye(3)[np.tile(LABELS, 86)]
    parts = {"graph": {0: [1], 1: [0, 515], 515: [1]}}
    for x, y, rows in [("x", "y", slice(6)), ("allx", "ally", slice(510)), ("tx", "ty", slice(510, 516))]:
        parts |= {x: scipy.sparse.csr_matrix(features[rows]), y: one_hot[rows]}
    for part, value in parts.items():
        (site / f"ind.{name}.{part}").write_bytes(pickle.dumps(value))
    (site / f"ind.{name}.test.index").write_text("".join(f"{node}\n" for node in range(510, 516)))
    monkeypatch.setattr("torch_geometric.datasets.Planetoid.url", str(site))
    dataset = load_dataset(name)
    assert dataset.graph.num_edges == 4 + 516 and dataset.masks["test"].sum() == 6
    np.testing.assert_allclose(dense(dataset.graph.features), features / features.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "pyg_class", "file"),
    [
        ("photo", "Amazon", "amazon_electronics_photo.npz"),
        ("computers", "Amazon", "amazon_electronics_computers.npz"),
        ("cs", "Coauthor", "ms_academic_cs.npz"),
        ("physics", "Coauthor", "ms_academic_phy.npz"),
        ("cora-full", "CitationFull", "cora.npz"),
    ],
)
def test_gnn_benchmark_layout_keeps_counts_and_is_cached(name, pyg_class, file, site, monkeypatch):
    matrices = {"adj": ADJACENCY, "attr": scipy.sparse.csr_array(FEATURES)}
    parts = ("data", "indices", "indptr", "shape")
    arrays = {f"{key}_{part}": getattr(matrix, part) for key, matrix in matrices.items() for part in parts}
    np.savez(site / file, labels=LABELS, idx_to_class={0: "a pickled dict"}, **arrays)
    url = site.as_uri() + ("/{}.npz" if name == "cora-full" else "/")
    monkeypatch.setattr(f"torch_geometric.datasets.{pyg_class}.url", url)
    assert_is_the_miniature(load_dataset(name))
    (site / file).unlink()
    assert_is_the_miniature(load_dataset(name))


def test_reddit_layout_and_a_broken_download_leaves_nothing(site, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_geometric.datasets.Reddit.url", (site / "reddit.zip").as_uri())
    (site / "reddit.zip").write_bytes(b"PK cut short")
    with pytest.raises(calkit.InputError, match="Cannot download"):
        load_dataset("reddit")
    assert not list((tmp_path / "cache" / "datasets").iterdir())
    np.savez(site / "reddit_data.npz", feature=FEATURES.astype(float), label=LABELS, node_types=LABELS + 1)
    scipy.sparse.save_npz(site / "reddit_graph.npz", scipy.sparse.coo_matrix(ADJACENCY + ADJACENCY.T))
    with zipfile.ZipFile(site / "reddit.zip", "w") as archive:
        for file in ("reddit_data.npz", "reddit_graph.npz"):
            archive.write(site / file, file)
    dataset = load_dataset("reddit")
    assert_is_the_miniature(dataset)
    assert dataset.masks["val"][0].tolist() == (LABELS == 1).tolist()


def test_ogb_layout(site, monkeypatch):
    import_ogb()
    tables = {"edge": EDGES.T, "node-feat": FEATURES, "node-label": LABELS, "node_year": LABELS + 2000}
    tables = {
        f"raw/{key}": value for key, value in (tables | {"num-node-list": [6], "num-edge-list": [5]}).items()
    }
    tables |= {"split/time/train": [0, 1], "split/time/valid": [2], "split/time/test": [3, 4, 5]}
    with zipfile.ZipFile(site / "arxiv.zip", "w") as archive:
        archive.mkdir("arxiv/processed")
        for file, rows in tables.items():
            text = "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)
            archive.writestr(f"arxiv/{file}.csv.gz", gzip.compress(text.encode()))
    open_url = urllib.request.urlopen
    monkeypatch.setattr(urllib.request, "urlopen", lambda url: open_url((site / url.split("/")[-1]).as_uri()))
    for _ in ("downloaded", "cached"):
        dataset = load_dataset("ogbn-arxiv")
        assert_is_the_miniature(dataset)
        assert dataset.masks["val"].nonzero().tolist() == [[0, 2]]


@pytest.mark.slow
def test_importing_ogb_does_not_start_its_version_check(tmp_path):
    (tmp_path / "outdated.py").write_text("raise SystemExit('the version check was imported')")
    code = "from calkit.data.download import import_ogb; import_ogb()"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["cora", "photo", "cora-full", "reddit", "ogbn-arxiv"])
def test_offline_is_one_clear_message(name, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(urllib.request, "urlopen", unreachable)
    monkeypatch.setattr("torch_geometric.io.fs.cp", unreachable)
    with pytest.raises(calkit.InputError, match=f"Cannot download the dataset '{name}'.*CALKIT_DATA"):
        load_dataset(name)
    assert not list((tmp_path / "cache" / "datasets").iterdir())
