"""A sparse matrix times a dense one, outside autograd: the kernel's call, and its twin."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calkit.ops.backend import extension, launch
from calkit.ops.buffers import empty
from calkit.ops.segments import segment_reduce
from calkit.sparse import Csr

# (first column read, first column written, width)
Segments = Sequence[tuple[int, int, int]]

_CACHE_FLOATS = 1 << 22
_SLAB_COLUMNS = 32
_TWIN_FLOATS = 1 << 21


def native_handle(matrix: Csr) -> object:
    """The matrix as the kernels take it. Use through `matrix.cached`."""
    arrays = (matrix.offsets, matrix.indices, matrix.values, matrix.row_scale, matrix.column_scale)
    return extension.module.Csr(*arrays, matrix.shape[1], launch(matrix.offsets))


def multiply(matrix: Csr, x: Tensor, out: Tensor, segments: Segments, accumulate: bool = False) -> None:
    """Writes or adds the given columns of matrix @ x to `out`."""
    handle, where = matrix.cached(native_handle), launch(x)
    if not (x.is_cpu and x.numel() > 2 * _CACHE_FLOATS and matrix.nnz > 32 * len(x)):
        extension.module.sparse_product(handle, x, out, segments, accumulate, where)
        return
    # Each row of x is read many times, so it pays to copy a few columns at a time into a slab that stays in cache.
    for source, target, width in segments:
        for start in range(0, width, _SLAB_COLUMNS):
            columns = min(_SLAB_COLUMNS, width - start)
            slab = empty(x, len(x), _SLAB_COLUMNS)
            slab[:, :columns] = x[:, source + start : source + start + columns]
            extension.module.sparse_product(
                handle, slab, out, [(0, target + start, columns)], accumulate, where
            )


def portable_multiply(matrix: Csr, x: Tensor) -> Tensor:
    """matrix @ x, a bounded number of entries at a time, so nothing has the size of entries times width."""
    if matrix.column_scale is not None:
        x = x * matrix.column_scale[:, None].to(x.dtype)
    out = x.new_zeros(matrix.shape[0], x.shape[1])
    step = max(_TWIN_FLOATS // max(x.shape[1], 1), 1)
    starts = torch.arange(0, matrix.nnz + step, step, device=x.device).clamp(max=matrix.nnz)
    rows = (torch.searchsorted(matrix.offsets, starts, right=True) - 1).tolist()
    for begin, first, last in zip(range(0, matrix.nnz, step), rows, rows[1:], strict=False):
        messages = x.index_select(0, matrix.indices[begin : begin + step])
        if matrix.values is not None:
            messages *= matrix.values[begin : begin + step, None]
        offsets = (matrix.offsets[first : last + 2] - begin).clamp(0, len(messages))
        out[first : last + 1] += segment_reduce(messages, offsets)
    return out if matrix.row_scale is None else out.mul_(matrix.row_scale[:, None])
