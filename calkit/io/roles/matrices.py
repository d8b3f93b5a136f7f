"""A row of numbers per node: logits, probabilities, features, and several labels per node."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calkit import spill
from calkit.errors import CalibrationWarning, InputError, listing
from calkit.io import names
from calkit.io.formats.cells import Cells, distinct
from calkit.io.formats.table import Array, Column, Table
from calkit.io.formats.typed import BAGS
from calkit.io.roles.columns import FEW_ROWS, Rows, as_table, find_ids, plain_columns, summary

_MOST_WIDTH = 256  # a wider table is still taken thousands of rows at a time, since each column costs a call


def as_matrix(table: Table | Array, role: str, taken: Sequence[str] = (), known: Cells | None = None) -> Rows:
    """`taken` names columns that other options read, and `known` has the ids of the nodes."""
    if isinstance(table, Array):
        return _from_array(table, role)
    ids = find_ids(as_table(table), _unnamed_ids(table, role, known))
    columns = _value_columns(table, role, ids, taken)
    if not columns:
        raise InputError(f"it has no column of numbers for the {role}.")
    _refuse_spreadsheet_habits(columns, ids)
    values, titles = _side_by_side(columns, "f4" if role == "features" else "f8"), _titles(columns, role)
    return Rows(values, ids and ids.keys, summary(table, columns, ids), titles, table.blank_lines)


def _side_by_side(columns: list[Column], dtype: str) -> np.ndarray:
    values = spill.empty((len(columns[0].cells), len(columns)), dtype)
    for rows in spill.chunks(len(values), min(len(columns), _MOST_WIDTH)):
        with np.errstate(over="ignore"):
            values[rows] = np.array([column.numbers_at(rows) for column in columns], dtype).T
    return values


def as_fitted(content: Table | Array, fitted: list[str]) -> Table | Array:
    """Features as a calibrator was fitted on them: its columns of a wider table, or as many as it had."""
    if isinstance(content, Table):
        if set(fitted) <= content.by_name.keys() and not names.is_numbering(fitted):
            content.file.use = content.file.use or fitted
    elif content.title == BAGS:  # later nodes may all lack the last features
        content.columns = list(map(str, range(max(len(fitted), content.values.shape[1]))))
        content.values.resize(content.values.shape[0], len(content.columns))
    return content


def _from_array(array: Array, role: str) -> Rows:
    values = array.values[:, None] if array.values.ndim == 1 else array.values
    is_usable = values.dtype.kind in "biuf" and (role == "features" or not array.is_sparse)
    if values.ndim != 2 or 0 in values.shape or not is_usable:
        raise InputError(f"a table of numbers is needed, but it has {array}, of {values.dtype}.")
    return Rows(values, array.ids, str(array), array.columns)


def _unnamed_ids(table: Table, role: str, known: Cells | None) -> list[Column]:
    """A first or last column of text, or of whole numbers that never repeat and cannot be values."""
    others = plain_columns(table, *table.chosen)
    if not others or len(others) + len(table.chosen) < 2:
        return []
    ends = [c for c in (others[0], others[-1]) if c.could_be_ids and (c.is_text or len(table) > 2)]
    if role == "features" or not (role in ("labels", "known") or table.has_fractions):
        nodes = None if known is None or any(c.is_index for c in table.columns) else known
        ends = [c for c in ends if c.is_text or (nodes and distinct(c.keys)[0].sort().equals(nodes))]
    return [column for column in others[:1] if column.is_text] + ends


def _value_columns(table: Table, role: str, ids: Column | None, taken: Sequence[str]) -> list[Column]:
    """A column that the user names is used. A pattern leaves out the ids, the labels and the split."""
    named = set(table.file.use)
    gone = {ids, *(column for name in taken for column in table.matching(name))}
    gone |= {column for column in table.columns if column.is_index}
    if role not in ("labels", "known"):
        gone |= {c for c in table.columns if c.is_called(names.NO_VALUE) and not c.is_fractional}
    columns = [c for c in table.chosen or table.without() if c not in gone or c.name in named]
    if table.chosen:
        return columns
    first = columns[0] if columns and not table.file.id and (ids is None or ids.is_index) else None
    return [column for column in columns if _is_value(column, table, role, may_be_ids=column is first)]


def _is_value(column: Column, table: Table, role: str, may_be_ids: bool) -> bool:
    """False if it is known to be none: text, a label, a split, or what `apply` writes beside them."""
    if column.is_text and table.has_header:
        if role == "features" and not column.is_called(names.BESIDE):
            message = f"{table.file.path}: {column!r} is text, and so is not used as a feature."
            warnings.warn(message, CalibrationWarning, stacklevel=2)
        return False
    if column.is_called("(classifier)?confidence") and table.called(names.PREDICTION):
        return False
    if column.is_fractional or role in ("labels", "known"):
        return True
    if role == "probs" and column.is_called(names.DECISION):
        return False
    if role != "features" and table.has_fractions and column.is_called(names.BESIDE):
        return False
    if doubt := _doubt(column, role == "logits" and table.has_fractions, may_be_ids):
        advice = f"Leave it out with FILE::skip={column}, take it as FILE::id={column}, or use all: FILE::*"
        raise InputError(f"{column!r} {doubt}. {advice}")
    return True


def _doubt(column: Column, among_fractions: bool, may_be_ids: bool) -> str | None:
    """Why this column of whole numbers may be no value."""
    if column.is_called(f"{names.BESIDE}|index|idx"):
        return "is named like a label, a split or an index"
    if not (among_fractions or column.could_be_ids):
        return None
    numbers = column.require_numbers()
    if len(numbers) > 2 and column.could_be_ids:
        counts_rows = np.ptp(numbers) < len(numbers) or (np.diff(numbers) > 0).all()
        if may_be_ids or (counts_rows and (len(numbers) > FEW_ROWS or (column.place, numbers[0]) == (0, 0))):
            return "has whole numbers that never repeat, like ids or an index"
    if among_fractions and len(numbers) > 3 and np.ptp(numbers) > 0:
        return "has only whole numbers, unlike the other logits"
    return None


def _refuse_spreadsheet_habits(columns: list[Column], ids: Column | None) -> None:
    if ids is not None and re.fullmatch(r"(grand )?totals?:?", str(ids.keys[-1]), re.IGNORECASE):
        raise InputError(f"its last row, {str(ids.keys[-1])!r}, is a row of totals. Remove it.")
    commas = [column for column in columns if column.mentions(",") and column.numbers is not None]
    if commas and (points := [column for column in columns if column.mentions(".")]):
        raise InputError(f"{commas[0]!r} has decimal commas, so points in {points[0]!r} may mark thousands.")


def _titles(columns: list[Column], role: str) -> list[str] | None:
    if not all(column.name for column in columns):
        return None
    titles = [str(column if column.item is None else column.item) for column in columns]
    if role == "features" and len({column.name for column in columns if column.item}) > 1:
        return None  # several columns of lists
    meant = titles if role == "features" else names.undecorated(titles)
    if len(set(meant)) < len(meant):
        twins = [c for c, name in zip(columns, meant, strict=True) if name == max(meant, key=meant.count)]
        raise InputError(f"the columns {listing(twins)} stand for the same. Choose with FILE::COLUMN,COLUMN.")
    return titles


def _at_columns(values: Any, places: list[int]) -> Any:
    if not isinstance(values, np.ndarray):
        return values[:, places]
    # With any other mode, NumPy would make a second copy.
    return values.take(places, axis=1, out=spill.empty(values.shape, values.dtype), mode="clip")


def in_order(rows: Rows, orders: Sequence[Sequence[str] | None], strict: bool) -> Rows:
    """With its columns as in the first of `orders` that names them. If `strict`, other names are refused."""
    columns = rows.columns or []
    lists = [order for order in orders if order and len(set(order)) == len(columns)]
    for wanted, present in ((w, p) for w in lists for p in (columns, names.undecorated(columns))):
        places = names.places(wanted, present)
        if sorted(places) == list(range(len(columns))):
            values = rows.values if places == sorted(places) else _at_columns(rows.values, places)
            return replace(rows, values=values, columns=[columns[place] for place in places])
    if strict and lists and not names.is_numbering(lists[0]) and not names.is_numbering(columns):
        absent = min(lists[0], key=(columns + names.undecorated(columns)).count)
        raise InputError(f"it has no column for {absent!r}, but it has {listing(columns)}.")
    return rows
