"""Tables whose columns have types: Parquet files, folders of them, JSON and JSON Lines."""

import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import InputError
from calkit.io import names
from calkit.io.formats.cells import to_arrow, unzip
from calkit.io.formats.table import Array, Column, Table
from calkit.io.formats.text import read_utf8
from calkit.io.spec import FileSpec

BAGS = "lists of the features that each node has, as an array"


def read_parquet(file: FileSpec) -> Table:
    shards = [_read_shard(path, file.path) for path in file.files()]
    if len({frozenset(shard.column_names) for shard in shards}) != 1:
        raise InputError("a directory needs .parquet files, all with the same columns.")
    table = _as_table(pa.concat_tables(shards, promote_options="permissive"), file)
    # pandas keeps evenly spaced ids in the metadata, not in a column.
    ranges = [(index, len(shard)) for shard in shards for index in _indices(shard) if isinstance(index, dict)]
    if any(index["name"] or (index["start"], index["step"]) != (0, 1) for index, _ in ranges):
        ids = np.concatenate([index["start"] + index["step"] * np.arange(rows) for index, rows in ranges])
        table.columns.insert(0, Column(str(ranges[0][0]["name"] or ""), to_arrow(ids), stored_as_index=True))
    return table


def _read_shard(path: Path, folder: Path) -> pa.Table:
    import pyarrow.parquet

    with path.open("rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream).read()  # read_table would import pandas
    # Spark and Hive move a column into the names of folders, such as split=train.
    for name, value in re.findall(r"([^/]+)=([^/]*)/", path.relative_to(folder).as_posix()):
        table = table.append_column(name, pa.repeat(to_arrow([value])[0], len(table)))
    return table


def _indices(table: pa.Table) -> list[Any]:
    return (table.schema.pandas_metadata or {}).get("index_columns", [])


def _as_table(table: pa.Table, file: FileSpec) -> Table:
    """A column of equally long lists becomes one column per place."""
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        is_list = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        lengths = pc.unique(pc.list_value_length(cells)).to_pylist() if is_list else []
        if len(lengths) == 1 and lengths[0]:
            columns += [Column(name, part, item=at) for at, part in enumerate(unzip(cells, lengths[0]))]
        else:
            is_text = str(cells.type).startswith(
                ("dictionary", "large_string", "string_view", "date", "time")
            )
            cells = cells.cast(pa.string()) if is_text else cells
            columns.append(Column(name, cells, stored_as_index=name in _indices(table)))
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
