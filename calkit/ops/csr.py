"""A constant sparse matrix in compressed rows, checked once so that kernels can trust it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from calkit import spill
from calkit.errors import InputError
from calkit.ops.csr_gpu import Entries
from calkit.utils.caching import Caching
from calkit.utils.checks import MAX_EDGES, MAX_NODES, as_integers, as_tensor, require_within


class Csr(Caching):
    """Entry (r, c = indices[e]) is row_scale[r] * values[e] * column_scale[c]; a missing array is all ones.

    int64 offsets, int32 indices and float32 factors are kept without a copy, and must not change afterwards.
    """

    def __init__(
        self,
        offsets: Any,
        indices: Any,
        columns: int,
        values: Any = None,
        row_scale: Any = None,
        column_scale: Any = None,
    ) -> None:
        offsets, indices = as_integers(offsets, "offsets"), as_integers(indices, "indices")
        _check_structure(offsets, indices, columns)
        self.device, self.nnz, self.shape = indices.device, len(indices), (len(offsets) - 1, int(columns))
        self.offsets = offsets.to(self.device, torch.int64).contiguous()
        self.indices = indices.int().contiguous()
        self.values = self._factors(values, self.nnz, "values")
        self.row_scale = self._factors(row_scale, self.shape[0], "row_scale")
        self.column_scale = self._factors(column_scale, self.shape[1], "column_scale")

    def _factors(self, factors: Any, length: int, name: str) -> Tensor | None:
        if factors is None:
            return None
        factors = as_tensor(factors, name)
        if factors.shape != (length,):
            raise InputError(f"{name} has the shape {list(factors.shape)}, but [{length}] is needed.")
        return factors.to(self.device, torch.float32).contiguous()

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Csr":
        matrix = matrix.tocsr()
        return cls(matrix.indptr, matrix.indices, matrix.shape[1], matrix.data)

    @classmethod
    def from_dense(cls, matrix: Tensor) -> "Csr":
        (rows, columns), dense, count = matrix.shape, matrix.cpu().numpy(), int(matrix.count_nonzero())
        offsets, done = np.full(rows + 1, count), 0
        indices, values = spill.empty(count, np.int32), spill.empty(count, np.float32)
        for part in spill.chunks(rows, columns):
            flat = dense[part].reshape(-1)
            places = np.flatnonzero(flat != 0)
            offsets[part] = done + places.searchsorted(np.arange(part.stop - part.start) * columns)
            indices[done : done + len(places)], values[done : done + len(places)] = (
                places % columns,
                flat[places],
            )
            done += len(places)
        return cls(offsets, indices, columns, values).to(matrix.device)

    def __repr__(self) -> str:
        return f"Csr(shape={self.shape}, nnz={self.nnz})"

    def __matmul__(self, x: Tensor) -> Tensor:
        from calkit.ops import propagate

        return propagate(self, x)

    def scaled(self, row_scale: Tensor | None = None, column_scale: Tensor | None = None) -> "Csr":
        """diag(row_scale) @ self @ diag(column_scale). It shares the entries, and the transpose's."""
        scaled = object.__new__(Csr)
        vars(scaled).update(self.__getstate__(), _unscaled=self._without_scales())
        scaled.row_scale = _times(self.row_scale, self._factors(row_scale, self.shape[0], "row_scale"))
        scaled.column_scale = _times(
            self.column_scale, self._factors(column_scale, self.shape[1], "column_scale")
        )
        return scaled

    def _without_scales(self) -> "Csr":
        if self.row_scale is None and self.column_scale is None:
            return self
        if "_unscaled" not in vars(self):
            self._unscaled = Csr(self.offsets, self.indices, self.shape[1], self.values)
        return self._unscaled

    @property
    def T(self) -> "Csr":
        return self.cached(_transposed)

    def select(self, rows: Tensor | None = None, columns: Tensor | None = None) -> "Csr":
        """The given rows and distinct columns (None for all), numbered in the order given."""
        if rows is None and columns is None:
            return self
        if self.device.type == "cpu":
            matrix = self._entries() if rows is None else self._entries()[rows.cpu().numpy()]
            part = self._like(matrix if columns is None else matrix[:, columns.cpu().numpy()])
        else:
            entries = self._on_gpu() if rows is None else self._on_gpu().at_rows(rows)
            part = Csr(*(entries if columns is None else entries.at_columns(columns)))
        return part.scaled(_at(self.row_scale, rows), _at(self.column_scale, columns))

    def to(self, device: torch.device | str) -> "Csr":
        indices = self.indices.to(device)
        if indices is self.indices:
            return self
        return Csr(self.offsets, indices, self.shape[1], self.values, self.row_scale, self.column_scale)

    def rows_of_entries(self) -> Tensor:
        """[nnz]: the row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.nnz)

    def entry_values(self) -> Tensor:
        """[nnz]: each entry with its scales multiplied in."""
        values = self.values
        if values is None:
            values = torch.ones(self.nnz, dtype=torch.float32, device=self.device)
        if self.row_scale is not None:
            values = values * self.row_scale[self.rows_of_entries()]
        return values if self.column_scale is None else values * self.column_scale[self.indices]

    def to_dense(self) -> Tensor:
        places = self.rows_of_entries() * self.shape[1] + self.indices
        dense = torch.zeros(self.shape[0] * self.shape[1], dtype=torch.float32, device=self.device)
        return dense.index_add_(0, places, self.entry_values()).view(self.shape)

    def to_scipy(self) -> Any:
        """A copy, as a scipy.sparse.csr_array."""
        return self._as_scipy(self.entry_values().cpu().numpy()).copy()

    def _as_scipy(self, data: np.ndarray) -> Any:
        import scipy.sparse

        # SciPy wants one integer type, and narrowing the offsets spares a copy of the indices.
        offsets = self.offsets.int() if self.nnz < 2**31 else self.offsets
        return scipy.sparse.csr_array((data, self.indices.cpu().numpy(), offsets.cpu().numpy()), self.shape)

    def _entries(self) -> Any:
        return self._as_scipy(np.zeros(self.nnz, bool) if self.values is None else self.values.numpy())

    def _on_gpu(self) -> Entries:
        return Entries(self.offsets, self.indices, self.shape[1], self.values)

    def _like(self, matrix: Any) -> "Csr":
        values = None if self.values is None else matrix.data
        return Csr(matrix.indptr, matrix.indices, matrix.shape[1], values)


def _transposed(matrix: Csr) -> Csr:
    if matrix.row_scale is not None or matrix.column_scale is not None:
        return matrix._without_scales().T.scaled(matrix.column_scale, matrix.row_scale)
    if matrix.device.type != "cpu":
        return Csr(*matrix._on_gpu().transposed())
    return _sorted_by_column(matrix) if spill.current() else matrix._like(matrix._entries().T.tocsr())


def _sorted_by_column(matrix: Csr) -> Csr:
    """The transpose, for a job that spills: SciPy's would be in memory."""
    order = torch.from_numpy(spill.stable_order(matrix.indices.numpy()))
    offsets = pad(matrix.indices.bincount(minlength=matrix.shape[1]).cumsum(0), (1, 0))
    values = None if matrix.values is None else matrix.values[order]
    return Csr(offsets, matrix.rows_of_entries()[order], matrix.shape[0], values)


def _at(scale: Tensor | None, chosen: Tensor | None) -> Tensor | None:
    return scale if scale is None or chosen is None else scale[chosen]


def _times(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first * second


def _check_structure(offsets: Tensor, indices: Tensor, columns: int) -> None:
    if offsets.ndim != 1 or indices.ndim != 1 or not len(offsets):
        raise InputError(
            "offsets and indices must be flat arrays, and offsets has one entry more than the rows."
        )
    if not isinstance(columns, int | np.integer) or columns < 0:
        raise InputError(f"The number of columns must be a whole number, but it is {columns!r}.")
    require_within(max(len(offsets) - 1, int(columns)), MAX_NODES, "rows or columns")
    require_within(len(indices), MAX_EDGES, "entries")
    if offsets[0] != 0 or offsets[-1] != len(indices) or (offsets[1:] < offsets[:-1]).any():
        raise InputError(f"offsets must rise from 0 to the number of indices, {len(indices)}.")
    low, high = (int(end) for end in torch.aminmax(indices)) if len(indices) else (0, -1)
    if low < 0 or high >= columns:
        raise InputError(f"indices has {low if low < 0 else high}, but there are {columns} columns, from 0.")
