"""A sparse matrix times a dense one, outside autograd: the kernel's call, and its twin."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from calkit import spill
from calkit.ops.backend import extension, launch
from calkit.ops.csr import Csr
from calkit.ops.replay import each_pass
from calkit.ops.row_blocks import row_blocks
from calkit.ops.segments import segment_reduce

# (first column read, first column written, width)
Segments = Sequence[tuple[int, int, int]]

_TWIN_FLOATS = 1 << 21
_CALL_PRODUCTS = 1 << 31  # the multiply-adds of one call on the CPU: about half a second on one core
_STRIP = 32  # the kernel works on this many columns at a time or more, so cutting there costs nothing


def native_handle(matrix: Csr) -> object:
    """The matrix as the kernels take it. Use through `matrix.cached`."""
    arrays = (matrix.offsets, matrix.indices, matrix.values, matrix.row_scale, matrix.column_scale)
    handle = extension.module.Csr(*arrays, matrix.shape[1], launch(matrix.offsets))
    # A matrix that was made in a recorded pass has new entries in each replay.
    each_pass(handle.forget_layouts)
    return handle


def multiply(matrix: Csr, x: Tensor, out: Tensor, segments: Segments, accumulate: bool = False) -> None:
    """Writes or adds the given columns of matrix @ x to `out`."""
    # Each block packs `x` again, so these blocks are twice the usual size.
    for block in row_blocks(matrix, size=2):
        # A handle that is used again may keep a sorted copy of the block, in memory.
        handle = native_handle(block.matrix) if spill.current() else block.matrix.cached(native_handle)
        rows = block.at_rows(out)
        for columns in _column_groups(segments, block.matrix.nnz, x):
            extension.run("sparse_product", handle, x, rows, columns, accumulate, launch(x))


def _column_groups(segments: Segments, entries: int, x: Tensor) -> Sequence[Segments]:
    """The segments, in groups that are small enough for Ctrl-C to be answered between them."""
    if entries * x.shape[1] <= _CALL_PRODUCTS or not x.is_cpu:
        return (segments,)
    strips = [
        (source + done, target + done, min(_STRIP, width - done))
        for source, target, width in segments
        for done in range(0, width, _STRIP)
    ]
    return list(batched(strips, max(_CALL_PRODUCTS // (entries * _STRIP), 1)))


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
