"""Sets of nodes: a list of ids, a mask, or a column that says which set each node is in."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import InputError, listing
from calkit.io import names
from calkit.io.formats.table import Array, Column, Table
from calkit.io.roles.columns import Rows, as_table, find_ids, named_ids, only, rows_of, summary
from calkit.io.roles.labels import Labels

YES, NO = "1|true|yes|y|x", "0|false|no|n|na|nan|null|"


def as_node_set(content: Table | Array, role: str) -> Rows:
    """For each row, whether it is in the set `role`: train, calibration, test or held_out."""
    if isinstance(content, Array) and not _is_mask(as_table(replace(content, ids=None)).columns[0]):
        content.ids = None  # an archive's ids go with its masks; its lists hold ids themselves
    table = as_table(content)
    if len(table) == 1 < len(table.columns) and not table.has_header:
        table = table.transposed()
    column = only(table.chosen or _candidates(table, role), f"{role} set")
    beside_ids = column.is_called(names.ANY_SET) and named_ids(table) not in (None, column)
    if table.file.value or beside_ids or _is_split(column) or _is_mask(column):
        return rows_of(table, column, members(column, role, table.file.value))
    if len(table.called(names.ANY_SET)) > 1:  # of lists side by side, the shorter ones end in empty cells
        ids = Column(column.name, column.text.filter(pc.match_substring_regex(column.text, r"\S"))).keys
    else:
        ids = column.keys
    return Rows(np.ones(len(ids), bool), ids, summary(table, [], column))


def _candidates(table: Table, role: str) -> list[Column]:
    if named := list(filter(_is_split, table.without())) or table.called(*names.SETS[role], "mask"):
        return named
    if len(table.called(names.ANY_SET)) > 1:
        raise InputError(f"of its sets, none is called {role!r}. Name one with FILE::COLUMN.")
    others = [c for c in table.without() if not (c.is_index or c.is_called(names.LABEL))]
    if masks := [column for column in others if column.is_flags and _is_mask(column)]:
        return masks
    ids = find_ids(table, others[:1])
    # A column that repeats may divide the nodes into sets.
    harmless = [c for c in others if c.name and not c.is_flags and (c.could_be_ids or c.is_fractional)]
    for other in (column for column in others if column is not ids and column not in harmless):
        advice = f"Choose by it with FILE::{other},value=WORD, or take every row with FILE::{ids}."
        raise InputError(f"one column of ids, a mask or a split is needed, but it has {other!r}. {advice}")
    return [ids] if ids else []


def _is_split(column: Column) -> bool:
    mostly = 2 * sum(names.is_called(cell, names.ANY_SPLIT) for cell in column.sample) > len(column.sample)
    return mostly or (column.is_called(names.SPLIT) and not column.is_flags)


def _is_mask(column: Column) -> bool:
    if pa.types.is_boolean(column.cells.type):
        return True
    # Short lists of ids may consist of 0 and 1 too, but do not repeat.
    may_be_mask = column.is_text or not column.could_be_ids
    return may_be_mask and all(_fit(Labels.of(column).words, f"{YES}|{NO}"))


def _fit(words: list[str], pattern: str) -> np.ndarray:
    return np.array([bool(re.fullmatch(pattern, word, re.IGNORECASE)) for word in words])


def members(column: Column, role: str, values: list[str]) -> np.ndarray:
    labels = Labels.of(column)
    if values and -1 not in (places := names.places(values, labels.words)):
        return np.isin(labels.codes, places)
    understood, member = f"{YES}|{NO}", YES
    if _is_split(column):
        present = [word for word in names.SPLITS.get(role, ()) if _fit(labels.words, word).any()]
        understood, member = f"{names.ANY_SPLIT}|", [*present, role][0]
    strays = [
        word for word, fits in zip(labels.words, _fit(labels.words, understood), strict=True) if not fits
    ]
    if strays or values:
        found = f"{listing(labels.words)}, but not {listing(values)}" if values else listing(strays)
        advice = f"Say what marks the {role} set with FILE::value=WORD."
        raise InputError(
            f"{column!r} has {found}, but a mask has 1 or 0, and a split train, val or test. {advice}"
        )
    return _fit(labels.words, member)[labels.codes]
