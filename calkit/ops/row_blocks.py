"""A large matrix in blocks of rows, a kernel's call for each. Python answers Ctrl-C only between calls."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from calkit import spill
from calkit.ops.csr import Csr

# About a second on one core, for a kernel that gathers a few cache lines for each entry.
BLOCK_ENTRIES = 1 << 24
_LEAST_ENTRIES = 1 << 12


class RowBlock(NamedTuple):
    """The slices are None if the block is the whole matrix, which spares small matrices all slicing."""

    matrix: Csr
    rows: slice | None = None
    entries: slice | None = None

    def at_rows[T: (Tensor, Tensor | None)](self, tensor: T) -> T:
        return tensor if self.rows is None or tensor is None else tensor[self.rows]

    def at_entries[T: (Tensor, Tensor | None)](self, tensor: T) -> T:
        return tensor if self.entries is None or tensor is None else tensor[self.entries]


def row_blocks(matrix: Csr, size: int = 1) -> Sequence[RowBlock]:
    """Blocks of at most about `size` times BLOCK_ENTRIES entries, which share the matrix's memory."""
    entries, job = size * BLOCK_ENTRIES, spill.current()
    # A kernel may pack a copy of its dense operand, of up to about 10 bytes for each entry of the block.
    count = -(-matrix.nnz // (min(entries, max(job.least, _LEAST_ENTRIES)) if job else entries))
    if count <= 1 or matrix.device.type != "cpu":
        return (RowBlock(matrix),)
    return matrix.cached(lambda matrix: _cut(matrix, count), key=(_cut, count))


def _cut(matrix: Csr, count: int) -> list[RowBlock]:
    offsets, blocks = matrix.offsets.numpy(), []
    firsts = offsets.searchsorted(np.arange(count) * matrix.nnz // count)
    for first, end in pairwise(sorted({*firsts.tolist(), matrix.shape[0]})):
        block = RowBlock(matrix, slice(first, end), slice(int(offsets[first]), int(offsets[end])))
        part = Csr(
            offsets[first : end + 1] - offsets[first],
            block.at_entries(matrix.indices),
            matrix.shape[1],
            block.at_entries(matrix.values),
            block.at_rows(matrix.row_scale),
            matrix.column_scale,
        )
        blocks.append(block._replace(matrix=part))
    return blocks
