"""Parquet tables."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from calkit.errors import InputError
from calkit.io.arrow import Cells, to_arrow, unzip
from calkit.io.table import Column, Table


def read_parquet(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        columns = [
            part for pair in zip(table.column_names, table.columns, strict=True) for part in _plain(*pair)
        ]
    except pa.ArrowException as error:
        raise InputError(f"it is not a Parquet file of numbers and text: {error}") from error
    if not columns:
        raise InputError("the file has no columns.")
    columns = [*_range_index(table), *columns]
    return Table([Column(name, cells, place) for place, (name, cells) in enumerate(columns)])


def _plain(name: str, cells: Cells) -> list[tuple[str, Cells]]:
    """Columns of numbers or text. A column of equally long lists becomes one column per place."""
    kind = cells.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.unique(pc.list_value_length(cells)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise InputError(f"the lists in column {name!r} differ in length or are empty.")
        return [(str(place), part) for place, part in enumerate(unzip(cells, lengths[0]))]
    if pa.types.is_dictionary(kind):
        return _plain(name, cells.cast(kind.value_type))
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return [(name, cells if numeric else cells.cast(pa.string()))]


def _range_index(table: pa.Table) -> list[tuple[str, Cells]]:
    """pandas keeps evenly spaced ids in the metadata, not in a column."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and (index["name"] or (index["start"], index["step"]) != (0, 1)):
            ids = index["start"] + index["step"] * np.arange(len(table))
            return [(str(index["name"] or ""), to_arrow(ids))]
    return []
