"""The .npz layout of gnn-benchmark (Shchur et al. 2018), read without pickles."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from calkit.errors import InputError
from calkit.io.formats.arrays import read_csr
from calkit.utils.checks import MAX_CLASSES, as_known, as_tensor
from calkit.utils.files import atomic_path

CSR_PARTS = ("data", "indices", "indptr", "shape")
MASKS = ("train", "val", "test")


@dataclass
class StoredGraph:
    """A dataset as published. `adjacency[j, i]` is the edge j -> i, or its weight.

    `features` is CSR, dense or None.
    """

    adjacency: scipy.sparse.csr_array
    features: Any
    labels: np.ndarray
    masks: dict[str, np.ndarray] = field(default_factory=dict)


def read_npz(path: Path) -> StoredGraph:
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            return _parse(arrays)
    except (OSError, EOFError, TypeError, ValueError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an .npz dataset: {str(error).rstrip('.')}.") from error


def write_npz(stored: StoredGraph, path: Path) -> None:
    arrays = {"labels": stored.labels, **_csr_arrays("adj", stored.adjacency)}
    arrays |= {f"{name}_masks": mask for name, mask in stored.masks.items()}
    if scipy.sparse.issparse(stored.features):
        arrays |= _csr_arrays("attr", stored.features)
    elif stored.features is not None:
        arrays["attr_matrix"] = stored.features
    with atomic_path(path) as draft:
        np.savez(draft, allow_pickle=False, **arrays)


def _csr_arrays(prefix: str, matrix: scipy.sparse.csr_array) -> dict[str, Any]:
    return {f"{prefix}_{part}": getattr(matrix, part) for part in CSR_PARTS}


def _parse(arrays: Mapping[str, np.ndarray]) -> StoredGraph:
    _require(arrays, "adj_data")
    adjacency = read_csr(arrays, "adj")
    adjacency.eliminate_zeros()
    adjacency = adjacency.astype(bool) if (adjacency.data == 1).all() else adjacency
    nodes = adjacency.shape[0]
    if adjacency.shape[1] != nodes or nodes == 0:
        raise InputError(f"adj_shape must be square and not empty, but it is {adjacency.shape}")
    features = _read_features(arrays)
    if features is not None and (features.ndim != 2 or features.shape[0] != nodes):
        raise InputError(f"the features have the shape {features.shape}, but there are {nodes} nodes")
    labels = _require(arrays, "labels")
    if labels.size != nodes:
        raise InputError(f"labels has the shape {labels.shape}, but there are {nodes} nodes")
    labels = as_known(as_tensor(labels, "labels"), nodes, MAX_CLASSES).numpy()
    masks = {name: _read_masks(arrays, name, nodes) for name in MASKS if f"{name}_masks" in arrays}
    return StoredGraph(adjacency, features, labels, masks)


def _require(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    if key not in arrays:
        raise InputError(
            f"it has no array {key!r}, only {sorted(arrays)}. A dataset needs adj_data, adj_indices, "
            "adj_indptr, adj_shape and labels; pass other layouts as --edges, --labels and --features"
        )
    return arrays[key]


def _read_features(arrays: Mapping[str, np.ndarray]) -> Any:
    if "attr_matrix" in arrays:
        return as_tensor(arrays["attr_matrix"], "attr_matrix").float().numpy()
    return read_csr(arrays, "attr") if any(f"attr_{part}" in arrays for part in CSR_PARTS) else None


def _read_masks(arrays: Mapping[str, np.ndarray], name: str, nodes: int) -> np.ndarray:
    masks = np.atleast_2d(arrays[f"{name}_masks"]).astype(bool)
    if masks.shape[1:] != (nodes,):
        raise InputError(f"{name}_masks has the shape {masks.shape}, but there are {nodes} nodes")
    return masks
