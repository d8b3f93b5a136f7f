"""Node features as a graph stores them: float32, and sparse if they are mostly zero."""

import math
import weakref
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from calkit.errors import InputError
from calkit.ops.csr import Csr
from calkit.utils import frames
from calkit.utils.checks import as_tensor, first_true, largest_magnitude, require_finite

_SAMPLED_ROWS = 256


@torch.inference_mode(False)
def as_features(features: Any) -> Tensor | Csr | None:
    """The storage follows from the values alone, so equal features give equal results however they came."""
    if features is None:
        return None
    if isinstance(features, Tensor) and features.layout != torch.strided:
        features = _from_sparse_tensor(features)
    elif hasattr(features, "tocsr"):
        features = _from_scipy(features)
    stored = _sparse(features) if isinstance(features, Csr) else _dense(as_tensor(features, "features"))
    return stored if stored.shape[1] else None


def _mostly_zero(nonzero: int, shape: tuple[int, ...]) -> bool:
    return 2 * nonzero < math.prod(shape)


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InputError(f"features must have the shape [nodes, features], but it has {list(shape)}.")


def _dense(features: Tensor) -> Tensor | Csr:
    features = (features[:, None] if features.ndim == 1 else features).float()
    _require_matrix(features.shape)
    if _mostly_zero(int(features.count_nonzero()), features.shape):
        return _sparse(Csr.from_dense(features))
    require_finite(features, "features")
    return features.contiguous()


def _sparse(features: Csr) -> Tensor | Csr:
    values = features.entry_values()
    if not math.isfinite(largest_magnitude(values)):
        row = int(features.rows_of_entries()[first_true(~values.isfinite())])
        raise InputError(f"features has NaN or infinity, first in row {row}.")
    if not _mostly_zero(features.nnz, features.shape):
        return features.to_dense()
    # Bags of words need no values, which halves what a product has to read.
    return Csr(features.offsets, features.indices, features.shape[1]) if (values == 1).all() else features


def _from_scipy(features: Any) -> Csr:
    _require_matrix(features.shape)
    matrix = features.tocsr().astype(np.float32, copy=False)
    if not matrix.has_canonical_format or not matrix.data.all():
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return Csr.from_scipy(matrix)


def _from_sparse_tensor(features: Tensor) -> Csr:
    _require_matrix(features.shape)
    entries = features.detach().to_sparse_coo().coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    offsets = torch.searchsorted(rows[values != 0], torch.arange(len(features) + 1, device=rows.device))
    return Csr(offsets, columns[values != 0], features.shape[1], values[values != 0])


class Watch:
    """Tells whether the array that some features came from has since been written to."""

    def __init__(self, given: Any, stored: Tensor | Csr | None) -> None:
        source = given.data if hasattr(given, "tocsr") else given
        source = source if isinstance(source, Tensor | np.ndarray) or frames.is_pandas(source) else stored
        is_dense = (
            source is not None
            and not isinstance(source, Csr)
            and getattr(source, "layout", torch.strided) == torch.strided
        )
        self._source = weakref.ref(source) if is_dense else lambda: None
        self._mark = _mark(self._source())

    def has_changed(self) -> bool:
        return (source := self._source()) is not None and _mark(source) != self._mark


def _mark(array: Any) -> tuple[int, int] | None:
    if array is None:
        return None
    version, array = 0, frames.values_of(array) if frames.is_pandas(array) else array
    if isinstance(array, Tensor):
        # torch counts its own writes, so a sample of rows is enough for those made through NumPy.
        version = 0 if array.is_inference() else array._version
        array = array.detach()[:: max(len(array) // _SAMPLED_ROWS, 1)].float().cpu().numpy()
    return version, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) if array.size else 0
