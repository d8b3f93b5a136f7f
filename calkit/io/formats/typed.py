"""Tables whose columns have types: Parquet files, folders of them, JSON and JSON Lines."""

import io
import itertools
import json
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from calkit import spill
from calkit.errors import InputError
from calkit.io import names
from calkit.io.formats.cells import to_arrow, unzip
from calkit.io.formats.mapped import MappedColumn, in_a_file, read_mapped, write_batches
from calkit.io.formats.table import Array, Column, Table
from calkit.io.formats.text import read_utf8
from calkit.io.spec import FileSpec

BAGS = "lists of the features that each node has, as an array"
_READ_BYTES = 1 << 16  # of each column at a time, in place of a whole row group
_LEAST_ROWS = 1024  # in a batch


def read_parquet(file: FileSpec) -> Table:
    shards = [_Shard.of(path, file.path) for path in file.files()]
    if len({frozenset(shard.schema.names) for shard in shards}) != 1:
        raise InputError("a directory needs .parquet files, all with the same columns.")
    if (job := spill.current()) and any(shard.rows for shard in shards):
        table = _mapped(job, shards, file)
    else:
        table = _as_table(pa.concat_tables([s.read() for s in shards], promote_options="permissive"), file)
    # pandas keeps evenly spaced ids in the metadata, not in a column.
    ranges = [(index, s.rows) for s in shards for index in _indices(s.schema) if isinstance(index, dict)]
    if any(index["name"] or (index["start"], index["step"]) != (0, 1) for index, _ in ranges):
        parts = (to_arrow(index["start"] + index["step"] * np.arange(rows)) for index, rows in ranges)
        ids = in_a_file(parts, pa.int64()) if job else pa.chunked_array(list(parts))
        table.columns.insert(
            0, type(table.columns[0])(str(ranges[0][0]["name"] or ""), ids, stored_as_index=True)
        )
    return table


@dataclass
class _Shard:
    path: Path
    rows: int
    stored: pa.Schema
    partition: list[tuple[str, str]]  # Spark and Hive move a column into the names of folders: split=train

    @staticmethod
    def of(path: Path, folder: Path) -> "_Shard":
        with opened_parquet(path) as file:
            partition = re.findall(r"([^/]+)=([^/]*)/", path.relative_to(folder).as_posix())
            return _Shard(path, file.metadata.num_rows, file.schema_arrow, partition)

    @property
    def schema(self) -> pa.Schema:
        named = [pa.field(name, pa.string()) for name, _ in self.partition]
        return pa.schema([*self.stored, *named], self.stored.metadata)

    def read(self) -> pa.Table:
        with opened_parquet(self.path) as file:
            return self._with_partition(file.read())  # read_table would import pandas

    def batches(self, entries: int) -> Iterator[pa.Table]:
        """Of about so many cells each."""
        with opened_parquet(self.path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            size = max(entries * self.rows // max(cells_in(file.metadata), 1), _LEAST_ROWS)
            for batch in file.iter_batches(size):
                yield self._with_partition(pa.Table.from_batches([batch]))

    def _with_partition(self, table: pa.Table) -> pa.Table:
        for name, value in self.partition:
            table = table.append_column(name, pa.repeat(to_arrow([value])[0], len(table)))
        return table


@contextmanager
def opened_parquet(path: Path, **options: Any) -> Iterator[Any]:
    import pyarrow.parquet

    with path.open("rb") as stream:
        yield pyarrow.parquet.ParquetFile(stream, **options)


def cells_in(metadata: Any) -> int:
    """Each entry of a list counts."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(group.column(place).num_values for group in groups for place in range(group.num_columns))


def _mapped(job: spill.Job, shards: list[_Shard], file: FileSpec) -> Table:
    """The first batch says which columns have equally long lists."""
    schema = pa.unify_schemas([shard.schema for shard in shards], promote_options="permissive")
    batches = (batch for shard in shards for batch in shard.batches(job.least // 4))
    batches = (
        batch if batch.schema == schema else batch.select(schema.names).cast(schema) for batch in batches
    )
    columns = _as_table(first := next(batches), file).columns
    layout = pa.schema([(str(place), column.cells.type) for place, column in enumerate(columns)])
    unsplit = {column.name for column in columns if column.item is None}

    def flat(batch: pa.Table) -> pa.Table:
        found = [column.cells for column in _as_table(batch, file, unsplit).columns]
        if [cells.type for cells in found] != layout.types:
            raise InputError("the lists in one of its columns differ in length.")
        return pa.table(found, schema=layout)

    name, tables = os.fsencode(file.path.resolve()), map(flat, itertools.chain([first], batches))
    path = job.folder.step(xxhash.xxh3_128_hexdigest(name), lambda to: write_batches(to, tables, layout))
    indices, pairs = _indices(shards[0].schema), zip(columns, read_mapped(path).columns, strict=True)
    return Table([MappedColumn(c.name, cells, 0, c.item, c.name in indices) for c, cells in pairs], file)


def _indices(schema: pa.Schema) -> list[Any]:
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _as_table(table: pa.Table, file: FileSpec, unsplit: Container[str | None] = ()) -> Table:
    """A column of equally long lists becomes one column per place."""
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        is_list = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        lengths = (
            pc.unique(pc.list_value_length(cells)).to_pylist() if is_list and name not in unsplit else []
        )
        if len(lengths) == 1 and lengths[0]:
            columns += [Column(name, part, item=at) for at, part in enumerate(unzip(cells, lengths[0]))]
        else:
            is_text = str(cells.type).startswith(
                ("dictionary", "large_string", "string_view", "date", "time")
            )
            cells = cells.cast(pa.string()) if is_text else cells
            columns.append(Column(name, cells, stored_as_index=name in _indices(table.schema)))
    return Table(columns or [Column(None, to_arrow([]))], file)


def read_json(file: FileSpec, role: str, lines: bool) -> Table | Array:
    import pyarrow.json

    text = read_utf8(file.path)
    if lines or re.search(rb"}\s*\n\s*{", text):  # Spark and BigQuery call their JSON Lines .json too
        return _as_table(pyarrow.json.read_json(io.BytesIO(text)), file)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        if isinstance(content, dict):
            return _from_object(content, file, role)
        if isinstance(content[0], list):
            return Array(np.array(content))
        rows = pa.array(content)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(f"its JSON forms no table: {error}") from error
    if pa.types.is_struct(rows.type):
        return _as_table(pa.Table.from_struct_array(rows), file)
    return Table([Column(None, rows)], file)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice.")
    return content


def _from_object(content: dict[str, Any], file: FileSpec, role: str) -> Table | Array:
    """Its keys are the names of columns or else ids, each with a value or a list."""
    keys, values = list(content), list(content.values())
    if isinstance(values[0], dict):  # as pandas writes it: {column: {id: cell}}
        ids = list(dict.fromkeys(itertools.chain(*values)))
        content = {"": ids} | {key: [dict(content[key]).get(row) for row in ids] for key in keys}
    elif not isinstance(values[0], list) or not (file.use or "id" in keys or all(map(names.is_usual, keys))):
        if role == "features" and isinstance(values[0], list) and len(set(map(len, values))) > 1:
            return _bags(keys, values)
        content = {"id": keys, "value": values}
    return _as_table(pa.table(content), file)


def _bags(ids: list[str], lists: list[list[int]]) -> Array:
    """Lists of different lengths number the features that a node has, as in SNAP's graphs."""
    import scipy.sparse

    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    columns = np.array(list(itertools.chain(*lists)))
    if columns.dtype.kind != "i":
        raise ValueError("its lists differ in length.")
    matrix = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (len(ids), columns.max() + 1))
    return Array(matrix, Column("id", to_arrow(ids)).keys, title=BAGS)
