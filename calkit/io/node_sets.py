"""Sets of nodes: a list of ids, a mask, or a table with a column for the split."""

import numpy as np
import pyarrow.compute as pc

from calkit.errors import InputError
from calkit.io import names
from calkit.io.arrays import Array
from calkit.io.arrow import to_arrow, to_numpy
from calkit.io.formats import read_file
from calkit.io.nodes import Nodes
from calkit.io.paths import File
from calkit.io.table import Column, Table


def read_node_set(file: File, role: str, nodes: Nodes) -> np.ndarray:
    """The sorted nodes of the set `role`: train, calibration or test."""
    source = read_file(file, role, nodes.given_ids)
    ids, mask = _from_array(source) if isinstance(source, Array) else _from_table(source, role)
    if mask is not None:
        chosen = nodes.join(ids and ids.keys, len(mask))[mask]
    else:
        assert ids is not None
        chosen = nodes.join(ids.keys, len(ids.cells))
    if not len(chosen):
        raise InputError("it selects no nodes.")
    return np.sort(chosen).astype(np.int64)


def _from_array(array: Array) -> tuple[Column | None, np.ndarray | None]:
    values = np.atleast_1d(array.dense().squeeze())
    if values.ndim != 1:
        raise InputError(
            f"one mask or list of ids is needed, but the array has the shape {list(values.shape)}."
        )
    column = Column(None, to_arrow(values))
    if values.dtype == bool or _is_mask(column):
        return None if array.ids is None else Column("id", to_arrow(array.ids)), values != 0
    return column, None


def _is_mask(column: Column) -> bool:
    # As ids, more than two zeros and ones would repeat.
    return len(column.cells) > 2 and column.is_flags


def _names_splits(column: Column) -> bool:
    words = {word for spellings in names.SPLITS.values() for word in spellings}
    cells = [cell.strip().lower() for cell in column.text[:100].to_pylist()]
    return 2 * sum(cell in words for cell in cells) > len(cells)


def _from_table(table: Table, role: str) -> tuple[Column | None, np.ndarray | None]:
    """The ids, and which rows are chosen (None: all)."""
    if len(table) == 1 and not table.has_header:
        table = Table([table.row(0)])
    ids, split = (
        table.named_ids(),
        table.called(names.SPLIT) or next(filter(_names_splits, table.columns), None),
    )
    others = table.without(ids, table.index, table.called(names.LABEL))
    flags = [column for column in others if _is_mask(column)]
    ids = ids or next((c for c in others if c not in flags and c is not split), table.index)
    if split is not None and split not in flags:
        return ids, _in_split(split, role)
    if not flags:
        if ids is None or (len(others) > 1 and not table.has_header):
            raise InputError("one column of ids, or a mask, is needed. Call the column of ids id.")
        return ids, None
    return ids, _mask_for(role, flags).require_numbers() == 1


def _mask_for(role: str, flags: list[Column]) -> Column:
    """The only mask or, of several, the one named for `role`."""
    own = Table(flags).called([*names.ARRAYS[role], *("is" + word for word in names.SPLITS[role])])
    if own is None and len(flags) > 1:
        raise InputError(f"it has {len(flags)} columns of 0 and 1, but none is called {role!r}.")
    return own or flags[0]


def _in_split(split: Column, role: str) -> np.ndarray:
    parts = pc.utf8_lower(pc.utf8_trim_whitespace(split.text))
    present = pc.unique(parts).to_pylist()
    for word in names.SPLITS[role]:
        if word in present:
            return to_numpy(pc.is_in(parts, to_arrow([word])))
    raise InputError(f"{split} has {names.listing(present)}, but not {role!r}.")
