"""What all roles share: finding the ids and a column of values, and saying what was read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calkit.errors import InputError, listing
from calkit.io import names
from calkit.io.formats.cells import Cells, to_arrow
from calkit.io.formats.table import Array, Column, Table
from calkit.io.spec import FileSpec

FEW_ROWS = 10  # in so few, values may well count up or never repeat by chance


@dataclass
class Rows:
    """What was taken from a file, in the file's order."""

    values: Any
    ids: Cells | None
    summary: str = ""
    columns: list[str] | None = None
    blank_lines: dict[int, int] = field(default_factory=dict)


def summary(table: Table, used: Sequence[Column], ids: Column | None = None) -> str:
    if table.array:
        return table.array
    read = {ids, *used}
    unused = [column for column in table.columns if column not in read]
    parts = {"ids in": [ids] if ids else [], "used": used, "left out": unused}
    told = [f"{verb} {listing(list(dict.fromkeys(map(str, part))))}" for verb, part in parts.items() if part]
    return "; ".join([f"{len(table):,} rows", *told])


def as_table(content: Table | Array) -> Table:
    """An array as one column, with its ids beside it."""
    if isinstance(content, Array):
        values = None if content.is_sparse else np.atleast_1d(content.values.squeeze())
        if values is None or values.ndim > 2 or (content.ids is not None and len(content.ids) != len(values)):
            raise InputError(f"a dense list with one entry per node or id is needed, but it has {content}.")
        columns = [Column(None, to_arrow(vector), at) for at, vector in enumerate(np.atleast_2d(values.T))]
        content = Table(
            columns + ([] if content.ids is None else [Column("ids", content.ids)]),
            FileSpec(),
            array=str(content),
        )
    if not content.columns or not len(content):
        raise InputError("it has no rows of data.")
    return content


def only(columns: Sequence[Column], what: str, setting: str = "COLUMN") -> Column:
    if len(columns) != 1:
        found = f"each of {listing(columns)} could be" if columns else "no column is"
        raise InputError(f"{found} the {what}. Name one with FILE::{setting}.")
    return columns[0]


def named_ids(table: Table) -> Column | None:
    """The column that the user names for the ids, or else the one whose name says so."""
    if table.file.id:
        return None if table.file.id == "none" else only(table.select([table.file.id]), "ids", "id=COLUMN")
    used = set(table.file.use)
    free = [c for c in table.without() if c.name and c.name not in used and c.item is None]
    named = [column for column in free if names.names_ids(str(column)) and not column.is_fractional]
    # A column that repeats, such as the id of a node's team, is no rival. Nor is a copy.
    rivals = [column for column in named if column.could_be_ids or column.is_called("(node)?id")]
    if rivals:
        return only(
            [rivals[0], *(c for c in rivals if not c.keys.equals(rivals[0].keys))], "ids", "id=COLUMN"
        )
    return next(
        iter([*(c for c in free if c.is_called(names.WEAK_ID) and not c.is_fractional), *named]), None
    )


def find_ids(table: Table, unnamed: Sequence[Column]) -> Column | None:
    """The named ids; else the first of `unnamed`; else an index, of which pandas writes the oldest last."""
    if (ids := named_ids(table)) or table.file.id:
        return ids
    return next(iter([*unnamed, *(c for c in reversed(table.without(*table.chosen)) if c.is_index)]), None)


def plain_columns(table: Table, *dropped: Column | None) -> list[Column]:
    """Those whose names do not give them away as an index, a label or a split."""
    return [c for c in table.without(*dropped) if not (c.is_index or c.is_called(names.BESIDE))]


def rows_of(table: Table, column: Column, values: Any) -> Rows:
    """The values of one column, with the ids beside it."""
    others = plain_columns(table, column)
    unnamed = [c for c in others[:1] if c.could_be_ids or (len(others) == 1 and not c.is_fractional)]
    ids = find_ids(table, unnamed)
    return Rows(values, ids and ids.keys, summary(table, [column], ids), None, table.blank_lines)


def value_column(table: Table, role: str) -> Column:
    """The column that the user names, or the one with a usual name, or the only one beside the ids."""
    ids = named_ids(table)
    others = [column for column in table.without(ids) if not column.is_index]
    if named := table.chosen or table.called(*names.USUAL[role]):
        return only(named, role)
    if role in ("labels", "known") and sum(column.is_flags for column in others) > 1:
        advice = "Pass --multilabel, write the argmax of one-hot rows, or name one with FILE::COLUMN."
        raise InputError(f"it has several columns of 0 and 1. {advice}")
    if len(others) == 2 and ids is None and not table.file.id:
        # The first has the ids, unless only the second could.
        return others[0 if others[1].could_be_ids and not others[0].could_be_ids else 1]
    return only(others, role)
