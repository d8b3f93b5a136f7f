"""Downloads from an HTTPS server on the loopback address, which holds files in each published layout."""

import gzip
import hashlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
import trustme
from loopback import HOST, Proxy, Site, serving

import calkit
from calkit.data import download, fetch, load_dataset

PUBLISHED = dict(download.URLS)
EDGES = np.array([[0, 1, 2, 3, 4], [1, 2, 0, 4, 5]])
ADJACENCY = scipy.sparse.csr_array((np.ones(5), tuple(EDGES)), shape=(6, 6))
FEATURES = np.array([[3, 0, 1], [0, 2, 0], [1, 1, 0], [0, 0, 5], [2, 0, 2], [0, 4, 0]], dtype=np.float32)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture(autouse=True)
def site(monkeypatch, tmp_path):
    """Stands in for every publisher. No other host can be looked up."""
    look_up, authority = socket.getaddrinfo, trustme.CA()

    def only_loopback(host, *arguments, **options):
        assert host == HOST
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")] + ["CALKIT_DATA"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CALKIT_CACHE", str(tmp_path / "cache"))
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
    (tmp_path / "site").mkdir()
    with serving(Site, tmp_path / "site", authority) as server:
        for name, url in PUBLISHED.items():
            file = Path(url).name if Path(url).suffix else "."
            monkeypatch.setitem(download.URLS, name, f"{server.url}/{file}")
        yield server


def dense(features):
    return (features if isinstance(features, torch.Tensor) else features.to_dense()).numpy()


def assert_is_the_miniature(dataset, features=FEATURES):
    expected = (ADJACENCY + ADJACENCY.T).toarray() + np.eye(6)
    np.testing.assert_array_equal(dataset.graph.adjacency.to_dense(), expected)
    np.testing.assert_allclose(dense(dataset.graph.features), features, rtol=1e-6)
    assert dataset.labels.tolist() == LABELS.tolist() and dataset.classes == 3


def assert_refused(name, cause):
    with pytest.raises(
        calkit.InputError, match=f"(?s)Cannot download the dataset '{name}'.*{cause}"
    ) as error:
        load_dataset(name)
    assert not list(Path(os.environ["CALKIT_CACHE"], "datasets").iterdir())
    return str(error.value)


def publish_npz(site, file="amazon_electronics_photo.npz"):
    matrices = {"adj": ADJACENCY, "attr": scipy.sparse.csr_array(FEATURES)}
    parts = ("data", "indices", "indptr", "shape")
    arrays = {f"{key}_{part}": getattr(matrix, part) for key, matrix in matrices.items() for part in parts}
    np.savez(site.folder / file, labels=LABELS, idx_to_class={0: "a pickled dict"}, **arrays)


def publish_reddit(site, adjacency, features, labels):
    np.savez(site.folder / "reddit_data.npz", feature=features, label=labels, node_types=labels + 1)
    scipy.sparse.save_npz(site.folder / "reddit_graph.npz", scipy.sparse.coo_matrix(adjacency), False)
    with zipfile.ZipFile(site.folder / "reddit.zip", "w") as archive:
        for file in ("reddit_data.npz", "reddit_graph.npz"):
            archive.write(site.folder / file, file)


def test_every_paper_dataset_has_an_https_address():
    assert set(PUBLISHED) == set(calkit.PAPER_DATASETS)
    assert all(url.startswith("https://") for url in PUBLISHED.values())


@pytest.mark.pyg(layers=False)
def test_the_addresses_are_those_of_pyg():
    from torch_geometric import datasets

    assert PUBLISHED["cora"] == PUBLISHED["citeseer"] == PUBLISHED["pubmed"] == datasets.Planetoid.url
    assert PUBLISHED["reddit"] == datasets.Reddit.url
    assert PUBLISHED["cora-full"] == datasets.CitationFull.url.format("cora")
    assert PUBLISHED["photo"].startswith(datasets.Amazon.url)
    assert PUBLISHED["cs"].startswith(datasets.Coauthor.url)


def test_every_planetoid_file_has_a_hash():
    parts = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
    files = {f"ind.{name}.{part}" for name in ("cora", "citeseer", "pubmed") for part in parts}
    assert set(download.PLANETOID_HASHES.read_text().split()[1::2]) == files


@pytest.mark.pyg(layers=False)
def test_published_cora_equals_the_npz_file(data_dir, site):
    shutil.copytree(data_dir / "raw" / "cora", site.folder, dirs_exist_ok=True)
    fetched, stored = load_dataset("cora"), load_dataset(data_dir / "cora.npz")
    assert torch.equal(fetched.graph.edge_index, stored.graph.edge_index)
    assert torch.equal(fetched.labels, stored.labels)
    assert torch.equal(fetched.masks["val"], stored.masks["val"])
    np.testing.assert_array_equal(dense(fetched.graph.features), dense(stored.graph.features))


@pytest.fixture
def planetoid(name, site, tmp_path, monkeypatch):
    """Publishes a miniature with its hashes, and returns its features."""
    # PyG takes the 500 nodes after the training nodes for validation, so the file cannot be smaller.
    features, one_hot = np.tile(FEATURES, (86, 1)), np.eye(3)[np.tile(LABELS, 86)]
    parts = {"graph": {0: [1], 1: [0, 515], 515: [1]}}
    for x, y, rows in [("x", "y", slice(6)), ("allx", "ally", slice(510)), ("tx", "ty", slice(510, 516))]:
        parts |= {x: scipy.sparse.csr_matrix(features[rows]), y: one_hot[rows]}
    for part, value in parts.items():
        (site.folder / f"ind.{name}.{part}").write_bytes(pickle.dumps(value))
    (site.folder / f"ind.{name}.test.index").write_text("".join(f"{node}\n" for node in range(510, 516)))
    lines = [
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}" for file in site.folder.iterdir()
    ]
    (tmp_path / "hashes").write_text("\n".join(lines))
    monkeypatch.setattr(download, "PLANETOID_HASHES", tmp_path / "hashes")
    return features


@pytest.mark.pyg(layers=False)
@pytest.mark.parametrize("name", ["citeseer", "pubmed"])
def test_planetoid_layout(name, planetoid):
    dataset = load_dataset(name)
    assert dataset.graph.num_edges == 4 + 516 and dataset.masks["test"].sum() == 6
    np.testing.assert_allclose(dense(dataset.graph.features), planetoid / planetoid.sum(1, keepdims=True))


@pytest.mark.pyg(layers=False)
@pytest.mark.parametrize("name", ["pubmed"])
@pytest.mark.parametrize("part", ["x", "graph", "test.index"])
def test_a_tampered_file_stops_all_unpickling(name, part, planetoid, site, monkeypatch):
    with (site.folder / f"ind.{name}.{part}").open("ab") as file:
        file.write(b"\n")
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    assert_refused(name, f"ind.{name}.{part} is not the published file")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("photo", "amazon_electronics_photo.npz"),
        ("computers", "amazon_electronics_computers.npz"),
        ("cs", "ms_academic_cs.npz"),
        ("physics", "ms_academic_phy.npz"),
        ("cora-full", "cora.npz"),
    ],
)
def test_gnn_benchmark_layout_keeps_counts_and_is_cached(name, file, site, capfd):
    publish_npz(site, file)
    for _ in ("downloaded", "cached"):
        assert_is_the_miniature(load_dataset(name))
    assert site.asked == [f"/{file}"] and capfd.readouterr() == ("", "")


def test_reddit_layout(site):
    publish_reddit(site, ADJACENCY + ADJACENCY.T, FEATURES.astype(float), LABELS)
    dataset = load_dataset("reddit")
    assert_is_the_miniature(dataset)
    assert dataset.masks["val"][0].tolist() == (LABELS == 1).tolist()


def test_a_first_load_takes_few_bytes_per_edge(site):
    nodes = 3000
    upper = scipy.sparse.triu(scipy.sparse.random_array((nodes, nodes), density=0.3, rng=0), k=1)
    publish_reddit(site, upper + upper.T, np.ones((nodes, 1)), np.arange(nodes) % 3)
    tracemalloc.start()
    try:
        edges = load_dataset("reddit").graph.num_edges
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert edges == 2 * upper.nnz + nodes
    assert peak < 24 * edges


def test_ogb_layout(site, capfd):
    tables = {"edge": EDGES.T, "node-feat": FEATURES, "node-label": LABELS, "node_year": LABELS + 2000}
    tables = {
        f"raw/{key}": value for key, value in (tables | {"num-node-list": [6], "num-edge-list": [5]}).items()
    }
    tables |= {"split/time/train": [0, 1], "split/time/valid": [2], "split/time/test": [3, 4, 5]}
    with zipfile.ZipFile(site.folder / "arxiv.zip", "w") as archive:
        archive.mkdir("arxiv/processed")
        for file, rows in tables.items():
            text = "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)
            archive.writestr(f"arxiv/{file}.csv.gz", gzip.compress(text.encode()))
    dataset = load_dataset("ogbn-arxiv")
    assert_is_the_miniature(dataset)
    assert dataset.masks["val"].nonzero().tolist() == [[0, 2]]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_importing_ogb_does_not_start_its_version_check(tmp_path):
    (tmp_path / "outdated.py").write_text("raise SystemExit('the version check was imported')")
    code = "from calkit.data.download import import_ogb; import_ogb()"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_broken_pyg_is_named_before_anything_is_fetched(site, broken_pyg):
    message = assert_refused("cora", "PyG.* does not import.*pip install")
    assert "network" not in message and not site.asked


def test_a_missing_ogb_is_named_before_anything_is_fetched(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "ogb.io.read_graph_raw", None)
    assert_refused("ogbn-arxiv", "pip install ogb")
    assert not site.asked


def test_an_untrusted_certificate_is_refused(site, tmp_path):
    publish_npz(site)
    trustme.CA().cert_pem.write_to_path(tmp_path / "authority.pem")
    assert_refused("photo", "certificate could not be verified.*REQUESTS_CA_BUNDLE")
    assert not site.asked


def begin(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "1000")
    handler.end_headers()
    handler.wfile.write(b"PK")


@pytest.mark.parametrize("start", [lambda handler: None, begin], ids=["before the answer", "within the file"])
def test_a_stalled_server_times_out(site, monkeypatch, start):
    monkeypatch.setattr(fetch, "TIMEOUT", 0.2)
    site.misbehave = lambda handler: (start(handler), site.closing.wait(20))
    assert_refused("photo", "timed out")


def test_a_file_cut_short_is_refused(site):
    site.misbehave = begin
    assert_refused("photo", "Check the network")


@pytest.mark.parametrize("name", ["photo", "reddit", "ogbn-arxiv"])
def test_a_missing_file_or_a_page_in_its_place_is_one_message(name, site):
    assert_refused(name, "404.*CALKIT_DATA")
    (site.folder / Path(PUBLISHED[name]).name).write_text("<html>Please sign in</html>")
    assert_refused(name, "not a zip file")


def test_redirects_are_followed_only_to_https(site):
    def redirect(handler):
        site.misbehave = None
        handler.send_response(302)
        handler.send_header("Location", f"{target.url}/moved.npz")
        handler.end_headers()

    publish_npz(site, "moved.npz")
    with serving(Site, site.folder) as target:
        site.misbehave = redirect
        assert_refused("photo", "which is not HTTPS")
        assert not target.asked
    site.misbehave, target = redirect, site
    assert_is_the_miniature(load_dataset("photo"))


def test_the_proxy_is_used_and_named_when_it_fails(site, monkeypatch):
    publish_npz(site)
    with serving(Proxy, site.folder) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert_is_the_miniature(load_dataset("photo"))
    assert proxy.asked == [site.url.removeprefix("https://")]
    shutil.rmtree(os.environ["CALKIT_CACHE"])
    with serving(Site, site.folder) as no_proxy:
        monkeypatch.setenv("HTTPS_PROXY", no_proxy.url)
        assert_refused("photo", "check HTTPS_PROXY")


def test_a_terminal_shows_progress(site, capsys, monkeypatch):
    publish_npz(site)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load_dataset("photo")
    assert "100%" in capsys.readouterr().err
