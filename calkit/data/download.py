"""The ten graphs of the GETS paper, fetched through PyG and OGB and cached as .npz files."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from rich.console import Console
from rich.live import Live

from calkit.data.cache import cache_dir
from calkit.errors import InputError
from calkit.io.npz import MASKS, StoredGraph, read_npz, write_npz


def download(name: str) -> Path:
    """The cached .npz file of the dataset, which is fetched if it is not there yet."""
    path = cache_dir("datasets") / f"{name}.npz"
    if not path.exists():
        # PyG would take the remains of a broken download for the whole file, so none may survive.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch, _progress(name, Path(scratch)):
            write_npz(_fetch(name, scratch), path)
    return path


@contextmanager
def _progress(name: str, folder: Path) -> Iterator[None]:
    """PyG reports no progress, so this shows how much has arrived in `folder`."""

    def arrived() -> str:
        size = 0
        with suppress(OSError):  # files come and go while they are unpacked
            for file in folder.rglob("*"):
                size += file.stat().st_size
        return f"Fetching {name}: {size / 1e6:.1f} MB written"

    with (
        Live(get_renderable=arrived, console=Console(stderr=True), transient=True),
        redirect_stdout(sys.stderr),
    ):
        yield


def _fetch(name: str, folder: str) -> StoredGraph:
    try:
        return SOURCES[name](folder)
    except InputError:
        raise
    except Exception as error:  # urllib, aiohttp, fsspec and OGB each have their own errors
        raise InputError(
            f"Cannot download the dataset {name!r} ({type(error).__name__}: {error}). Check the network. "
            f"To work offline, put {name}.npz in the folder that CALKIT_DATA names, "
            "or use --dataset generated."
        ) from error


def _adjacency(edge_index: np.ndarray, nodes: int) -> scipy.sparse.csr_array:
    present = np.ones(edge_index.shape[1], dtype=bool)
    return scipy.sparse.csr_array((present, tuple(edge_index)), shape=(nodes, nodes))


def _raw_files(dataset: str, folder: str, *names: str) -> list[Path]:
    """Download with a PyG class, but skip its processing, which binarises features and makes them dense."""
    import torch_geometric.datasets

    skipped = {"process": lambda self: None, "load": lambda self, path: None}
    downloader = type(dataset, (getattr(torch_geometric.datasets, dataset),), skipped)
    return [Path(path) for path in downloader(folder, *names).raw_paths]


def _gnn_benchmark(dataset: str, name: str, folder: str) -> StoredGraph:
    return read_npz(_raw_files(dataset, folder, name)[0])


def _planetoid(name: str, folder: str) -> StoredGraph:
    from torch_geometric.datasets import Planetoid

    data = Planetoid(folder, name)[0]
    masks = {part: data[f"{part}_mask"].numpy()[None] for part in MASKS}
    adjacency = _adjacency(data.edge_index.numpy(), data.num_nodes)
    return StoredGraph(adjacency, scipy.sparse.csr_array(data.x.numpy()), data.y.numpy(), masks)


def _reddit(folder: str) -> StoredGraph:
    nodes_file, graph_file = _raw_files("Reddit", folder)
    adjacency = scipy.sparse.csr_array(scipy.sparse.load_npz(graph_file).astype(bool))
    with np.load(nodes_file) as nodes:
        masks = {part: nodes["node_types"][None] == code for code, part in enumerate(MASKS, start=1)}
        return StoredGraph(adjacency, nodes["feature"].astype(np.float32), nodes["label"], masks)


def import_ogb() -> Any:
    """OGB's dataset class. Left alone, importing it would ask a package index for OGB's newest version."""
    hidden = "outdated" not in sys.modules
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    try:
        from ogb.nodeproppred import NodePropPredDataset
    except ImportError as error:
        raise InputError("The dataset 'ogbn-arxiv' needs OGB's package: pip install ogb.") from error
    finally:
        if hidden:
            del sys.modules["outdated"]
    return NodePropPredDataset


def _arxiv(folder: str) -> StoredGraph:
    dataset = import_ogb()("ogbn-arxiv", root=folder)
    (graph, labels), split = dataset[0], dataset.get_idx_split()
    nodes = np.arange(graph["num_nodes"])[None]
    masks = {
        part: np.isin(nodes, split[key]) for part, key in zip(MASKS, ("train", "valid", "test"), strict=True)
    }
    return StoredGraph(_adjacency(graph["edge_index"], nodes.size), graph["node_feat"], labels[:, 0], masks)


SOURCES: dict[str, Callable[[str], StoredGraph]] = {
    "cora": partial(_planetoid, "Cora"),
    "citeseer": partial(_planetoid, "CiteSeer"),
    "pubmed": partial(_planetoid, "PubMed"),
    "photo": partial(_gnn_benchmark, "Amazon", "photo"),
    "computers": partial(_gnn_benchmark, "Amazon", "computers"),
    "cs": partial(_gnn_benchmark, "Coauthor", "cs"),
    "physics": partial(_gnn_benchmark, "Coauthor", "physics"),
    "cora-full": partial(_gnn_benchmark, "CitationFull", "cora"),
    "ogbn-arxiv": _arxiv,
    "reddit": _reddit,
}
