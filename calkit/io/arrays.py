"""Arrays in .npy, .npz, safetensors and .pt files. Nothing is ever unpickled."""

import json
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calkit.errors import InputError
from calkit.io import names

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_TEXT_KEYS = ("ids", "class_names")
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    RuntimeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass
class Array:
    values: Any  # a NumPy array, a dense tensor or a SciPy sparse array
    ids: np.ndarray | None = None
    columns: list[str] | None = None

    @property
    def is_sparse(self) -> bool:
        return hasattr(self.values, "tocoo")

    def dense(self) -> np.ndarray:
        if self.is_sparse:
            raise InputError("it holds a sparse matrix, but a dense array is needed.")
        return _to_numpy(self.values)


def read_array(path: Path, role: str) -> Array:
    """The file's only array, or the one that is named for `role`, with the ids and class names beside it."""
    try:
        arrays = _open(path)
        array = Array(_choose(arrays, role, path))
        keys = {names.squash(key): key for key in arrays}
        if len(keys) > 1 and (key := keys.get("ids") or keys.get("nodeids")):
            array.ids = _to_numpy(arrays[key]).ravel()
        if role in ("logits", "probs") and (key := keys.get("classnames") or keys.get("classes")):
            array.columns = _to_numpy(arrays[key]).astype(str).ravel().tolist()
    except InputError:
        raise
    except _DAMAGE as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            fix = "Save plain numbers or text: np.save(path, array.astype(float)), or astype(str)."
            raise InputError(
                f"it is damaged or holds Python objects, which are never unpickled. {fix}"
            ) from error
        raise InputError(f"it is damaged, or is no {path.suffix} file: {error}") from error
    if isinstance(dtype := array.values.dtype, np.dtype) and (
        dtype.kind not in "biufUS" or dtype.char == "g"
    ):
        raise InputError(f"it holds {dtype}, but text or real numbers of up to 64 bits are needed.")
    return array


def _open(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() in (".npy", ".npz"):
        # A mapped file costs nothing until its size has been checked.
        content = np.load(path, mmap_mode="c", allow_pickle=False)
        return content if isinstance(content, Mapping) else {"": content}
    if path.suffix.lower() == ".safetensors":
        return _open_safetensors(path)
    return _open_torch(path)


def _open_safetensors(path: Path) -> Mapping[str, Any]:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    # The format has no arrays of text, so those are JSON lists in its metadata.
    return tensors | {key: np.array(json.loads(metadata[key])) for key in _TEXT_KEYS if key in metadata}


def _open_torch(path: Path) -> Mapping[str, Any]:
    import torch

    fix = "Export plain tensors: torch.save(data.edge_index, path), or a dict of tensors."
    try:
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, IndexError) as error:
        raise InputError(
            f"it is damaged or holds Python objects, which are never unpickled. {fix}"
        ) from error
    content = content if isinstance(content, dict) else {"": content}
    tensors = {str(key): value.detach() for key, value in content.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        raise InputError(f"it holds no tensor. {fix}")
    lists = {str(key): np.array(content[key]) for key in _TEXT_KEYS if isinstance(content.get(key), list)}
    return tensors | lists


def _choose(arrays: Mapping[str, Any], role: str, path: Path) -> Any:
    keys = {names.squash(key): key for key in arrays}
    for name in names.ARRAYS[role]:
        if name in keys:
            return _from_torch_sparse(arrays[keys[name]])
    if "adjindptr" in keys and (role == "edges" or (role == "features" and "attrindptr" in keys)):
        from calkit.io.npz import read_npz

        return read_npz(path).adjacency if role == "edges" else read_npz(path).features
    if {"format", "shape", "data"} <= keys.keys():
        return _scipy_archive(path)
    others = {name for other, known in names.ARRAYS.items() if other != role for name in known}
    if len(keys) == 1 and not others & keys.keys():
        return _from_torch_sparse(*arrays.values())
    raise InputError(
        f"it has no array called {names.ARRAYS[role][0]!r}, only {names.listing(list(arrays), 16)}."
    )


def _scipy_archive(path: Path) -> Any:
    """What scipy.sparse.save_npz wrote."""
    import scipy.sparse

    matrix = scipy.sparse.load_npz(path)
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return matrix


def _from_torch_sparse(values: Any) -> Any:
    if isinstance(values, np.ndarray) or str(values.layout) == "torch.strided":
        return values
    import scipy.sparse

    entries = values.to_sparse_coo()
    return scipy.sparse.coo_array(
        (_to_numpy(entries._values()), entries._indices().numpy()), shape=values.shape
    )


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    # NumPy has no bfloat16.
    return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
