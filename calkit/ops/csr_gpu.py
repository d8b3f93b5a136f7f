"""Cuts and transposes a sparse matrix without leaving its GPU. On the CPU, SciPy does both faster."""

from typing import NamedTuple

import torch
from torch import Tensor


class Entries(NamedTuple):
    """The first arguments of `Csr`."""

    offsets: Tensor
    indices: Tensor
    columns: int
    values: Tensor | None

    def at_rows(self, rows: Tensor) -> "Entries":
        starts, lengths = self.offsets[:-1][rows], self.offsets.diff()[rows]
        offsets = _running_sum(lengths)
        places = torch.repeat_interleave(starts - offsets[:-1], lengths)
        places += torch.arange(len(places), device=places.device)
        return Entries(offsets, self.indices[places], self.columns, self._values_at(places))

    def at_columns(self, columns: Tensor) -> "Entries":
        """`columns` must be distinct."""
        numbers = self.indices.new_full((self.columns,), -1)
        numbers[columns] = torch.arange(len(columns), dtype=numbers.dtype, device=numbers.device)
        indices = numbers.index_select(0, self.indices)
        places = (indices >= 0).nonzero()[:, 0]
        offsets = torch.searchsorted(places, self.offsets)
        return Entries(offsets, indices[places], len(columns), self._values_at(places))

    def transposed(self) -> "Entries":
        places = self.indices.argsort(stable=True)
        rows = torch.searchsorted(self.offsets[1:], places, right=True, out_int32=True)
        offsets = _running_sum(torch.bincount(self.indices, minlength=self.columns))
        return Entries(offsets, rows, len(self.offsets) - 1, self._values_at(places))

    def _values_at(self, places: Tensor) -> Tensor | None:
        return None if self.values is None else self.values[places]


def _running_sum(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
