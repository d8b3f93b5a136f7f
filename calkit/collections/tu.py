"""Folders in the format of the TUDataset collection."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from calkit.collections.graphset import GraphSet
from calkit.collections.reading import read_columns
from calkit.errors import InputError
from calkit.graph import Graph

INDICATOR = "_graph_indicator.txt"


def tu_indicators(folder: Path) -> list[Path]:
    """The files that mark `folder` as a TU dataset. PyG keeps them in raw/."""
    found = [*folder.glob(f"*{INDICATOR}"), *folder.glob(f"raw/*{INDICATOR}")]
    return sorted(path for path in found if not path.name.startswith("."))


def tu_name(folder: Path) -> str | None:
    """What the files of a TU dataset start with; None if the folder has none."""
    return next((file.name.removesuffix(INDICATOR) for file in tu_indicators(folder)), None)


def read_tu(folder: str | Path) -> GraphSet:
    """A node's features are its attributes, then its labels one-hot. Edges are made undirected."""
    indicators = tu_indicators(Path(folder))
    if len(indicators) != 1:
        raise InputError(f"{folder} must hold one file named *{INDICATOR}, but it has {len(indicators)}.")
    stem = str(indicators[0]).removesuffix(INDICATOR)
    owners = _read(stem, "graph_indicator", int, columns=1)[:, 0] - 1
    if not len(owners) or owners[0] != 0 or not np.isin(np.diff(owners), (0, 1)).all():
        raise InputError(f"{indicators[0]} must number the graphs from 1, in order and without gaps.")
    labels = _read(stem, "graph_labels", float, rows=owners[-1] + 1, columns=1)[:, 0]
    if not np.isfinite(labels).all() or (labels != labels.round()).any():
        raise InputError(f"{stem}_graph_labels.txt must hold classes, as whole numbers.")
    classes, labels = np.unique(labels.astype(int), return_inverse=True)
    if len(classes) < 2:
        raise InputError(f"{stem}_graph_labels.txt must have two classes or more.")
    graph = Graph(_edges(stem, owners), len(owners), _features(stem, len(owners)), undirected=True)
    offsets = torch.from_numpy(np.searchsorted(owners, np.arange(len(labels) + 1)))
    names = tuple(str(name) for name in classes)
    return GraphSet(graph, offsets, torch.from_numpy(labels), names, Path(stem).name)


def _read(stem: str, part: str, dtype: type, rows: int | None = None, columns: int | None = None) -> NDArray:
    path = Path(f"{stem}_{part}.txt")
    table = read_columns(path, delimiter=",", dtype=dtype)
    if rows not in (None, len(table)):
        raise InputError(f"{path} has {len(table)} rows, but {stem}{INDICATOR} calls for {rows}.")
    if len(table) and columns not in (None, table.shape[1]):
        raise InputError(f"{path} has {table.shape[1]} columns, but {columns} are needed.")
    return table


def _edges(stem: str, owners: NDArray) -> NDArray:
    edges = _read(stem, "A", int, columns=2).reshape(-1, 2) - 1
    outside = ((edges < 0) | (edges >= len(owners))).any(axis=1)
    if outside.any():
        raise InputError(f"Row {outside.argmax() + 1} of {stem}_A.txt has a node outside 1 to {len(owners)}.")
    between = owners[edges[:, 0]] != owners[edges[:, 1]]
    if between.any():
        raise InputError(f"Row {between.argmax() + 1} of {stem}_A.txt joins nodes of different graphs.")
    return edges.T


def _features(stem: str, nodes: int) -> NDArray | None:
    blocks = []
    if Path(f"{stem}_node_attributes.txt").exists():
        blocks.append(_read(stem, "node_attributes", np.float32, rows=nodes))
    if Path(f"{stem}_node_labels.txt").exists():
        for column in _read(stem, "node_labels", int, rows=nodes).T:
            blocks.append(column[:, None] == np.unique(column))
    return np.hstack(blocks, dtype=np.float32) if blocks else None
