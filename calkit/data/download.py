"""The ten graphs of the GETS paper: where they are published, and how each becomes a cached .npz file."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from calkit.data.cache import cache_dir
from calkit.data.npz import MASKS, StoredGraph, read_npz, write_npz
from calkit.errors import InputError
from calkit.utils.files import writing
from calkit.utils.pyg import require_pyg

PLANETOID_HASHES = Path(__file__).with_name("planetoid.sha256")

_GNN_BENCHMARK = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"
_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
URLS = {
    "cora": _PLANETOID,
    "citeseer": _PLANETOID,
    "pubmed": _PLANETOID,
    "photo": f"{_GNN_BENCHMARK}/amazon_electronics_photo.npz",
    "computers": f"{_GNN_BENCHMARK}/amazon_electronics_computers.npz",
    "cs": f"{_GNN_BENCHMARK}/ms_academic_cs.npz",
    "physics": f"{_GNN_BENCHMARK}/ms_academic_phy.npz",
    "cora-full": "https://github.com/abojchevski/graph2gauss/raw/master/data/cora.npz",
    "ogbn-arxiv": "https://snap.stanford.edu/ogb/data/nodeproppred/arxiv.zip",
    "reddit": "https://data.dgl.ai/dataset/reddit.zip",
}


def download(name: str) -> Path:
    """The cached .npz file of the dataset, which is fetched if it is not there yet."""
    path = cache_dir("datasets") / f"{name}.npz"
    if not path.exists():
        with writing(path), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write_npz(_read_published(name, Path(scratch)), path)
    return path


def _read_published(name: str, folder: Path) -> StoredGraph:
    try:
        return _READERS.get(name, _gnn_benchmark)(URLS[name], folder)
    except (InputError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot download the dataset {name!r}. {str(error).rstrip('.')}.\n"
            f"To do without a download, put {name}.npz in the folder that CALKIT_DATA names, "
            "or use --dataset generated."
        ) from error


def _fetch(url: str, folder: Path, sha256: str | None = None) -> Path:
    from calkit.data.fetch import fetch  # only a first use pays for importing requests

    return fetch(url, folder, sha256)


def _fetch_and_unzip(url: str, folder: Path) -> None:
    path = _fetch(url, folder)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    path.unlink()


def _adjacency(sources: np.ndarray, targets: np.ndarray, nodes: int) -> scipy.sparse.csr_array:
    present = np.ones(len(sources), dtype=bool)
    return scipy.sparse.csr_array((present, (sources, targets)), shape=(nodes, nodes))


def _gnn_benchmark(url: str, folder: Path) -> StoredGraph:
    return read_npz(_fetch(url, folder))


def _planetoid(name: str, url: str, folder: Path) -> StoredGraph:
    """These files are pickles, which can run code, so all must match their hashes before any is opened."""
    require_pyg("Reading its files")
    from torch_geometric.io import read_planetoid_data

    for sha256, file in map(str.split, PLANETOID_HASHES.read_text().splitlines()):
        if file.startswith(f"ind.{name}."):
            _fetch(f"{url}/{file}", folder, sha256)
    data = read_planetoid_data(str(folder), name)
    masks = {part: data[f"{part}_mask"].numpy()[None] for part in MASKS}
    sources, targets = data.edge_index.numpy()
    adjacency = _adjacency(sources, targets, data.num_nodes)
    return StoredGraph(adjacency, scipy.sparse.csr_array(data.x.numpy()), data.y.numpy(), masks)


def _reddit(url: str, folder: Path) -> StoredGraph:
    _fetch_and_unzip(url, folder)
    # The matrix's values are all 1, and as large as its indices, so they are left unread.
    with np.load(folder / "reddit_graph.npz") as edges:
        adjacency = _adjacency(edges["row"], edges["col"], int(edges["shape"][0]))
    with np.load(folder / "reddit_data.npz") as nodes:
        masks = {part: nodes["node_types"][None] == code for code, part in enumerate(MASKS, start=1)}
        return StoredGraph(adjacency, nodes["feature"].astype(np.float32), nodes["label"], masks)


def import_ogb() -> Any:
    """OGB's reader. Left alone, importing it would ask a package index for OGB's newest version."""
    hidden = "outdated" not in sys.modules
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    try:
        from ogb.io.read_graph_raw import read_csv_graph_raw
    except ImportError as error:
        raise InputError("Reading its files needs OGB's package: pip install ogb.") from error
    finally:
        if hidden:
            del sys.modules["outdated"]
    return read_csv_graph_raw


def _arxiv(url: str, folder: Path) -> StoredGraph:
    read_graphs = import_ogb()
    _fetch_and_unzip(url, folder)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # OGB announces each step
        (graph,) = read_graphs(str(folder / "arxiv" / "raw"))

    def column(name: str) -> np.ndarray:
        return np.loadtxt(folder / "arxiv" / f"{name}.csv.gz", dtype=np.int64, ndmin=1)

    nodes = np.arange(graph["num_nodes"])[None]
    splits = (column(f"split/time/{key}") for key in ("train", "valid", "test"))
    masks = {part: np.isin(nodes, split) for part, split in zip(MASKS, splits, strict=True)}
    sources, targets = graph["edge_index"]
    adjacency = _adjacency(sources, targets, nodes.size)
    return StoredGraph(adjacency, graph["node_feat"], column("raw/node-label"), masks)


_READERS: dict[str, Callable[[str, Path], StoredGraph]] = {
    **{name: partial(_planetoid, name) for name, url in URLS.items() if url == _PLANETOID},
    "ogbn-arxiv": _arxiv,
    "reddit": _reddit,
}
