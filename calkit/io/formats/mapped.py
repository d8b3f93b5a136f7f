"""Parquet shards for a job that spills: copied in batches to one Arrow file, which is memory-mapped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from calkit import spill
from calkit.io.formats.cells import Cells, as_typed, to_numpy
from calkit.io.formats.table import Column

SAMPLE_ROWS = 1 << 16  # these decide what a column is


def write_batches(path: Path, tables: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema) -> None:
    with pa.ipc.new_file(str(path), schema) as writer:
        for table in tables:
            writer.write(table)


def read_mapped(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def slices(cells: Cells) -> Iterator[Cells]:
    return (cells[part] for part in spill.chunks(len(cells), width=4))  # a text is worth several numbers


def in_a_file(parts: Iterable[Cells], kind: pa.DataType) -> pa.ChunkedArray:
    job, schema = spill.current(), pa.schema({"cells": kind})
    assert job is not None
    with job.folder.needing_room():
        write_batches(path := job.folder.new_path(), (pa.table([part], schema) for part in parts), schema)
    cells = read_mapped(path)["cells"]
    path.unlink()  # its room is freed with the mapping
    return cells


class _NotWhole(Exception):
    """Some id is no whole number."""


@dataclass(eq=False, repr=False)
class MappedColumn(Column):
    """A sample of its rows says what it is, and conversions go a slice at a time."""

    @cached_property
    def _sample(self) -> Column:
        runs = 64  # spread over the file, which may be sorted
        starts = range(0, len(self.cells), max(len(self.cells) // runs, SAMPLE_ROWS // runs))
        chunks = [chunk for start in starts for chunk in self.cells.slice(start, SAMPLE_ROWS // runs).chunks]
        return self._of(pa.chunked_array(chunks, self.cells.type))

    def _of(self, cells: Cells) -> Column:
        return Column(self.name, cells, self.place, self.item, self.stored_as_index)

    @property
    def is_text(self) -> bool:
        return self._sample.is_text

    @property
    def is_fractional(self) -> bool:
        return self._sample.is_fractional

    @property
    def is_flags(self) -> bool:
        return self._sample.is_flags

    @property
    def could_be_ids(self) -> bool:
        return self._sample.could_be_ids

    @cached_property
    def keys(self) -> Cells:
        if self.cells.type == pa.int64() and not self.cells.null_count:
            return self.cells
        try:
            return in_a_file(map(self._whole, slices(self.cells)), pa.int64())
        except _NotWhole:
            return in_a_file((as_typed(self._of(part).text) for part in slices(self.cells)), pa.string())

    def _whole(self, cells: Cells) -> Cells:
        if (keys := self._of(cells).keys).type != pa.int64():
            raise _NotWhole
        return keys

    @cached_property
    def numbers(self) -> np.ndarray | None:
        if self.cells.type == pa.float64() and not self.cells.null_count:
            return to_numpy(self.cells)
        values = spill.empty(len(self.cells), np.float64)
        for rows in spill.chunks(len(values)):
            if (part := self._of(self.cells[rows]).numbers) is None:
                return None
            values[rows] = part
        return values

    def numbers_at(self, rows: slice) -> np.ndarray:
        numbers = self._of(self.cells[rows]).numbers
        return super().numbers_at(rows) if numbers is None else numbers
