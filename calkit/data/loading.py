"""From an .npz file to a `Dataset`, with the preprocessing of the chosen protocol."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from calkit.data.dataset import Dataset
from calkit.data.download import download
from calkit.data.npz import StoredGraph, read_npz
from calkit.graph import Graph
from calkit.paper import PAPER_SIZES

ROW_NORMALISED = ("cora", "citeseer", "pubmed")
PAPER_WITHOUT_LOOPS = ("computers", "photo", "cs", "physics")
PAPER_LARGEST_COMPONENT = ("cora-full", *PAPER_WITHOUT_LOOPS)


def read_dataset(path: str | Path, protocol: str = "standard", directed: bool = False) -> Dataset:
    """An .npz file. If it has the sizes of one of the GETS paper's graphs, it is preprocessed as that one."""
    stored = read_npz(Path(path))
    return _prepared(stored, Path(path).stem, _recognised(stored), protocol, directed)


def read_published(name: str, copy: Path | None, protocol: str, directed: bool) -> Dataset:
    """One of the GETS paper's ten graphs, which is downloaded unless there is a `copy`."""
    return _prepared(read_npz(copy or download(name)), name, name, protocol, directed)


def _prepared(
    stored: StoredGraph, name: str, paper_name: str | None, protocol: str, directed: bool
) -> Dataset:
    if protocol == "paper" and paper_name in PAPER_LARGEST_COMPONENT:
        stored = _largest_component(stored)
    features = stored.features
    if paper_name in ROW_NORMALISED and features is not None:
        features = _row_normalised(features)
    self_loops = not (protocol == "paper" and paper_name in PAPER_WITHOUT_LOOPS)
    if stored.adjacency.dtype != bool and protocol != "paper" and paper_name is None:
        graph = Graph.from_scipy(stored.adjacency, features, undirected=not directed)
    else:
        incoming = _incoming(stored.adjacency.astype(bool, copy=False), directed, self_loops)
        graph = Graph.from_csr(incoming.indptr, incoming.indices, features=features, self_loops=self_loops)
    masks = {part: torch.from_numpy(mask) for part, mask in stored.masks.items()}
    labels = torch.from_numpy(stored.labels)
    return Dataset(name, graph, labels, int(labels.max()) + 1, masks=masks, paper_name=paper_name)


def _incoming(adjacency: scipy.sparse.csr_array, directed: bool, self_loops: bool) -> scipy.sparse.csr_array:
    """With sorted rows and its loops, so that `Graph` uses it in place and sorts no copy of all edges."""
    incoming = (adjacency.T if directed else adjacency + adjacency.T).tocsr()
    if self_loops:
        incoming = incoming + scipy.sparse.eye_array(incoming.shape[0], dtype=bool, format="csr")
    incoming.sum_duplicates()
    return incoming


def _recognised(stored: StoredGraph) -> str | None:
    """Which of the paper's graphs a file holds. Its name says nothing, since users' files may have any."""
    sizes = None if stored.features is None else (*stored.features.shape, stored.labels.max() + 1)
    return next((name for name, published in PAPER_SIZES.items() if published == sizes), None)


def _largest_component(stored: StoredGraph) -> StoredGraph:
    from scipy.sparse.csgraph import connected_components

    _, component = connected_components(stored.adjacency, directed=False)
    kept = np.flatnonzero(component == np.bincount(component).argmax())
    return StoredGraph(
        stored.adjacency[kept][:, kept],
        None if stored.features is None else stored.features[kept],
        stored.labels[kept],
        {part: mask[:, kept] for part, mask in stored.masks.items()},
    )


def _row_normalised(features: Any) -> Any:
    sums = abs(features).sum(axis=1)
    return scipy.sparse.diags_array(1 / np.where(sums > 0, sums, 1)) @ features
