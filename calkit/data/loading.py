"""From a name or a path to a `Dataset`, with the preprocessing of the chosen protocol."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from calkit.data.dataset import Dataset
from calkit.data.download import download
from calkit.data.generate import GENERATED, generate_dataset
from calkit.data.npz import StoredGraph, read_npz
from calkit.errors import InputError, suggest
from calkit.graph import Graph
from calkit.paper import PAPER_DATASETS, PAPER_SIZES

PROTOCOLS = ("standard", "paper")
ROW_NORMALISED = ("cora", "citeseer", "pubmed")
PAPER_WITHOUT_LOOPS = ("computers", "photo", "cs", "physics")
PAPER_LARGEST_COMPONENT = ("cora-full", *PAPER_WITHOUT_LOOPS)


def load_dataset(name_or_path: str | Path, protocol: str = "standard", directed: bool = False) -> Dataset:
    """A generated graph, an .npz file, $CALKIT_DATA/NAME.npz, or one of the GETS paper's ten graphs.

    Edges are symmetrised unless `directed`. `protocol="paper"` preprocesses as the released GETS code does.
    """
    if protocol not in PROTOCOLS:
        raise InputError(f"protocol must be 'standard' or 'paper', but it is {protocol!r}.")
    name, path = locate_dataset(name_or_path)
    if path is None and name in GENERATED:
        return generate_dataset(**GENERATED[name], name=name, cache=name != "generated")
    stored = read_npz(path or download(name))
    paper_name = name if name in PAPER_DATASETS and not _is_path(name_or_path) else _recognised(stored)
    if protocol == "paper" and paper_name in PAPER_LARGEST_COMPONENT:
        stored = _largest_component(stored)
    features = stored.features
    if paper_name in ROW_NORMALISED and features is not None:
        features = _row_normalised(features)
    self_loops = not (protocol == "paper" and paper_name in PAPER_WITHOUT_LOOPS)
    incoming = _incoming(stored.adjacency, directed, self_loops)
    graph = Graph.from_csr(incoming.indptr, incoming.indices, features=features, self_loops=self_loops)
    masks = {part: torch.from_numpy(mask) for part, mask in stored.masks.items()}
    labels = torch.from_numpy(stored.labels)
    return Dataset(name, graph, labels, int(labels.max()) + 1, masks=masks, paper_name=paper_name)


def locate_dataset(name_or_path: str | Path) -> tuple[str, Path | None]:
    """The dataset's name and its file, or None for one that is generated or downloaded. Reads nothing."""
    text, path = str(name_or_path), Path(name_or_path).expanduser()
    if _is_path(text):
        if not path.is_file():
            raise InputError(f"The dataset file {text} does not exist, or is not a file.")
        return path.stem, path
    name, folder = _canonical(text), os.environ.get("CALKIT_DATA")
    local = (
        {_canonical(file.stem): file for file in Path(folder).expanduser().glob("*.npz")} if folder else {}
    )
    if name in local and name not in GENERATED:
        return name, local[name]
    if name in GENERATED or name in PAPER_DATASETS:
        return name, None
    names = [*GENERATED, *sorted({*PAPER_DATASETS, *local})]
    raise InputError(
        f"There is no dataset {text!r}.{suggest(text, names)} Give the path of an .npz file, "
        f"or one of: {', '.join(names)}."
    )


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


def _is_path(name_or_path: str | Path) -> bool:
    path = Path(name_or_path).expanduser()
    return path.suffix.lower() == ".npz" or len(path.parts) > 1


def _canonical(name: str) -> str:
    """The built-in names are matched in any letter case."""
    return name.lower() if name.lower() in (*PAPER_DATASETS, *GENERATED) else name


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
