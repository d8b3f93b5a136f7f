"""Work in blocks of rows, so that nothing but a few whole tables has a row for each node.

A pass is made of three kinds of step: a sum over blocks (`summed`), from which a small model is fitted; a
product with the adjacency, which fills a table; and a function of the same rows of some tables (`Rowwise`).
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from calkit import Csr, ops, spill

ENTRIES = 1 << 18  # in a block: a megabyte of them stays in the processor's cache
_GPU_FACTOR = 64  # there, each block costs several launches
_LEAST_ROWS = 1024  # fewer would slow matrix products down
_FEW_ROWS = 64
_OWN_PAGES = 1 << 22  # bytes

Rows = slice | Tensor


class Rowwise:
    """A table that is never whole: its rows are `function` of the same rows of `tables`.

    `width` is that of the widest table that the function makes, if that is wider than those that it reads.
    """

    def __init__(self, function: Callable[..., Any], *tables: "Table", width: int = 1) -> None:
        self.function, self.tables = function, tables
        self.width: int = max(width, *map(_width, tables))
        self.shape: tuple[int] = (tables[0].shape[0],)
        self.device: torch.device = tables[0].device

    def __getitem__(self, rows: Rows) -> Any:
        return self.function(*(_at(table, rows) for table in self.tables))

    def filled(self, rows: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """The whole table, or its `rows`. `out` may be one of the tables that it reads."""
        count, start = self.shape[0] if rows is None else len(rows), 0
        for part in self.parts(rows):
            out = new_table(part, count) if out is None else out
            out[start : start + len(part)], start = part, start + len(part)
        assert out is not None
        return out

    def whole(self) -> "Rowwise":
        """The same table, computed once."""
        return Rowwise(torch.as_tensor, self.filled())

    def summed(self, rows: Tensor | None = None) -> Tensor:
        """In float64, the total over the blocks, for a function that sums over its block."""
        return reduce(add, (part.double() for part in self.parts(rows)))

    def parts(self, rows: Tensor | None = None) -> Iterator[Any]:
        """Its rows, a block at a time. A job that has a cluster computes them there."""
        return spill.map_blocks(self.__getitem__, list(self.blocks(rows)))

    def blocks(self, rows: Tensor | None = None) -> Iterator[Rows]:
        """At least one, though it may be empty."""
        size, count = block_size(self), self.shape[0] if rows is None else len(rows)
        for start in range(0, max(count, 1), size):
            part = slice(start, min(start + size, count))
            yield part if rows is None else rows[part]


Table = Tensor | Csr | Rowwise


def new_table(like: Tensor, rows: int) -> Tensor:
    """Zeros, with rows like those of `like`. The tables that a pass holds for long are made here.

    A large one has pages of its own, which go back to the system with it; the C allocator would keep them.
    """
    shape = torch.Size([rows, *like.shape[1:]])
    if not like.is_cpu or spill.current() or (size := shape.numel() * like.itemsize) < _OWN_PAGES:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # huge pages are faster, where the system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix. In float32 the native kernel is faster than torch's, unless the rows are few."""
    return (
        ops.linear(rows, matrix)
        if rows.dtype == torch.float32 and rows.shape[0] > _FEW_ROWS
        else rows @ matrix
    )


def block_size(table: Table) -> int:
    size = max(ENTRIES // max(_width(table), 1), _LEAST_ROWS)
    return size if table.device.type == "cpu" else size * _GPU_FACTOR


def _width(table: Table) -> int:
    if isinstance(table, Csr):
        return table.nnz // max(table.shape[0], 1)
    return table.width if isinstance(table, Rowwise) else table.shape[1:].numel()


def _at(table: Table, rows: Rows) -> Any:
    if isinstance(table, Csr):
        return sparse_rows(table, rows)
    return (
        table.index_select(0, rows) if isinstance(table, Tensor) and isinstance(rows, Tensor) else table[rows]
    )


def sparse_rows(matrix: Csr, rows: Rows) -> Csr:
    """`matrix.select`, in time that does not depend on the other rows."""
    starts, ends = matrix.offsets[:-1][rows], matrix.offsets[1:][rows]
    offsets = pad((ends - starts).cumsum(0), (1, 0))
    if isinstance(rows, slice):
        entries: Rows = slice(int(matrix.offsets[rows.start]), int(matrix.offsets[rows.stop]))
    else:
        entries = (starts - offsets[:-1]).repeat_interleave(ends - starts)
        entries += torch.arange(len(entries), device=entries.device)
    values = None if matrix.values is None else _at(matrix.values, entries)
    scales = None if matrix.row_scale is None else matrix.row_scale[rows], matrix.column_scale
    return Csr(offsets, _at(matrix.indices, entries), matrix.shape[1], values, *scales)
