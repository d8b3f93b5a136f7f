"""Arrays in .npy, .npz, safetensors, .pt and Matrix Market files. Nothing is ever unpickled."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from calkit.errors import InputError, listing
from calkit.io import names
from calkit.io.formats.cells import to_arrow
from calkit.io.formats.table import Array, Column
from calkit.io.formats.text import read_utf8
from calkit.io.spec import FileSpec
from calkit.utils import checks

Archive = Mapping[str, Any]
_EXPORT = "Export plain arrays, as in np.save(path, array.astype(float)) or torch.save(data.x, path)."


def read_array(file: FileSpec, suffix: str, role: str) -> Array:
    """The file's only array, or the one that is named for `role`, with the ids and class names beside it."""
    if file.skip or len(file.use) > 1:
        raise InputError("it holds arrays, which have no columns to name. Name one array with FILE::NAME.")
    try:
        archive = READERS[suffix](file.path)
        array, keys = _choose(archive, role, file), list(archive)
        for key in [file.id] if file.id else names.best_called(keys, ["(node)?ids"]) * (len(keys) > 1):
            array.ids = None if key == "none" else Column(key, to_arrow(_get(archive, key).ravel())).keys
        for key in names.best_called(keys, ["classnames|classes"]) if role in ("logits", "probs") else ():
            array.columns = _get(archive, key).astype(str).ravel().tolist()
        array.weights = _edge_weights(archive, array, file) if role == "edges" else None
        return array
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each library has its own for a damaged file
        if any(sign in repr(error) for sign in ("pickl", "Python objects")):
            raise InputError(
                f"it is damaged or holds Python objects, which are never unpickled. {_EXPORT}"
            ) from error
        raise InputError(f"it is damaged, or is no {suffix} file: {error}") from error


def _edge_weights(archive: Archive, edges: Array, file: FileSpec) -> np.ndarray | None:
    """An array that is only called `weights`, and does not have the edges' length, is for the nodes."""
    if file.weight is not None:
        return None if file.weight == "none" else _get(archive, file.weight)
    for key in names.best_called(list(archive), ["edgeweights?", "weights?"]):
        if names.is_called(key, "edge.*") or 2 * _get(archive, key).size == edges.values.size:
            return _get(archive, key)
    return None


def _read_numpy(path: Path) -> Archive:
    # A mapped file costs nothing until its size has been checked.
    content = np.load(path, mmap_mode="c", allow_pickle=False)
    if isinstance(content, Mapping) and {"format", "shape", "data"} <= content.keys():
        import scipy.sparse

        content = scipy.sparse.load_npz(path)
        if hasattr(content, "check_format"):
            content.check_format()
    return content if isinstance(content, Mapping) else {"": content}


def _read_safetensors(path: Path) -> Archive:
    with safetensors.safe_open(path, "pt") as file:
        tensors, notes = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    # The format has no arrays of text, so those are JSON lists in its metadata.
    return tensors | {key: json.loads(notes[key]) for key in ("ids", "class_names") if key in notes}


def _read_torch(path: Path) -> Archive:
    content = torch.load(path, map_location="cpu", weights_only=True)
    return {str(key): content[key] for key in content} if isinstance(content, dict) else {"": content}


def _read_matrix_market(path: Path) -> Archive:
    import scipy.io

    return {"": scipy.io.mmread(io.BytesIO(read_utf8(path)), spmatrix=False)}


READERS = {".npy": _read_numpy, ".npz": _read_numpy, ".pt": _read_torch, ".pth": _read_torch}
READERS |= {".safetensors": _read_safetensors, ".mtx": _read_matrix_market}


def _choose(archive: Archive, role: str, file: FileSpec) -> Array:
    keys, prefix = list(archive), {"edges": "adj", "features": "attr"}.get(role)
    found = file.use or names.best_called(keys, names.USUAL[role])
    if not found and prefix and f"{prefix}_indptr" in keys:
        return Array(read_csr(archive, prefix), title=repr(prefix))
    # A lone list of edges may serve as pairs, and the other way round.
    alike = ("edges", "pairs") if role in ("edges", "pairs") else ()
    others = [usual for name, usual in names.USUAL.items() if name not in alike]
    if len(keys) == 1 and not any(names.best_called(keys, usual) for usual in others):
        found = found or keys
    if len(found) != 1:
        raise InputError(f"which of {listing(found or keys, 16)} is the {role}? Name it with FILE::NAME.")
    return Array(_get(archive, found[0]), title=repr(found[0]) if found[0] else "an array")


def _get(archive: Archive, key: str) -> Any:
    """A NumPy or SciPy array of text or real numbers."""
    if key not in archive:
        raise InputError(f"it has no array {key!r}, only {listing(list(archive), 16)}.")
    values = archive[key]
    if isinstance(values, torch.Tensor):
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values  # bfloat16
        values = values.numpy(force=True) if values.layout == torch.strided else _as_scipy(values.detach())
    values = values if hasattr(values, "tocoo") else np.asarray(values)
    if values.dtype.kind not in "biufUS" or values.dtype.char == "g":
        raise InputError(f"it holds {values.dtype}, but text or real numbers of up to 64 bits are needed.")
    return values


def _as_scipy(sparse: torch.Tensor) -> Any:
    import scipy.sparse

    entries = sparse.to_sparse_coo()
    return scipy.sparse.coo_array((entries._values().numpy(), entries._indices().numpy()), sparse.shape)


def read_csr(archive: Archive, prefix: str) -> Any:
    """A sparse matrix of a dataset file, which keeps it as PREFIX_data, PREFIX_indices and so on."""
    import scipy.sparse

    keys = [f"{prefix}_{part}" for part in ("indices", "indptr", "shape")]
    indices, offsets, shape = (checks.as_integers(_get(archive, key), key).numpy() for key in keys)
    checks.require_within(int(shape.max()), checks.MAX_NODES, f"rows or columns in {prefix}_shape")
    data = _get(archive, f"{prefix}_data").astype(np.float32)
    matrix = scipy.sparse.csr_array((data, indices, offsets), shape=tuple(shape.tolist()))
    matrix.check_format(full_check=True)  # SciPy's compiled routines trust the indices
    if (np.diff(offsets) < 0).any():
        raise InputError(f"{prefix}_indptr must not decrease")
    return matrix
