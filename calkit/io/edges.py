"""Edge lists, edge_index arrays and adjacency matrices."""

import warnings

import numpy as np

from calkit.errors import CalibrationWarning, InputError
from calkit.io import names
from calkit.io.arrays import Array
from calkit.io.arrow import Cells, to_arrow
from calkit.io.formats import read_file
from calkit.io.paths import File
from calkit.io.table import Column, Table

# Without a header, two more columns may follow the ends: a weight and a time.
MOST_UNNAMED_COLUMNS = 4


def read_edges(file: File, known: Cells | None) -> tuple[Cells, Cells]:
    """The ids of the sources and of the targets. Weights are not read."""
    source = read_file(file, "edges", known)
    if isinstance(source, Array):
        return _from_array(source)
    if not len(source):
        warnings.warn(f"{file} has no edges, so every node is isolated.", CalibrationWarning, stacklevel=2)
        return to_arrow(np.arange(0)), to_arrow(np.arange(0))
    sources, targets = _named_ends(source) if source.has_header else _unnamed_ends(source)
    return sources.keys, targets.keys


def _from_array(array: Array) -> tuple[Cells, Cells]:
    values = array.values if array.is_sparse else array.dense()
    shape = values.shape
    is_matrix = len(shape) == 2 and shape[0] == shape[1] and (array.is_sparse or shape[0] > 2)
    if is_matrix and (array.is_sparse or values.dtype.kind in "bf" or 0 <= values.min() <= values.max() <= 1):
        ends = values.nonzero() if array.ids is None else array.ids[np.stack(values.nonzero())]
    elif len(shape) == 2 and 2 in shape and not array.is_sparse:
        ends = values if shape[0] == 2 else values.T
    else:
        raise InputError(
            f"edges must have the shape [2, E] or [E, 2], or be an adjacency matrix, not {list(shape)}."
        )
    return Column(None, to_arrow(ends[0])).keys, Column(None, to_arrow(ends[1])).keys


def _named_ends(table: Table) -> list[Column]:
    sources, targets = table.called(names.SOURCE), table.called(names.TARGET)
    if sources and targets:
        return [sources, targets]
    columns = table.columns
    if len(columns) > 2:
        columns = [c for c in columns if not c.is_called((*names.INDEX, *names.WEIGHT))]
    if len(columns) != 2:
        found = names.listing([column.name for column in table.columns])
        raise InputError(
            f"two columns of edge ends are needed, but it has {found}. Call them source and target."
        )
    return columns


def _unnamed_ends(table: Table) -> list[Column]:
    columns = table.columns
    if len(table) == 2 and len(columns) > MOST_UNNAMED_COLUMNS:
        # An edge_index that was written as two long lines.
        return [table.row(0), table.row(1)]
    if not 2 <= len(columns) <= MOST_UNNAMED_COLUMNS:
        count = f"{len(columns)} column{'s' * (len(columns) > 1)}"
        raise InputError(f"it has {count}, but an edge list has a source and a target on each line.")
    if len(columns) > 2 and not columns[2].is_fractional and _may_be_another_layout(table):
        raise InputError(
            f"it is unclear which of its {len(columns)} columns are the ends of the edges. "
            "Write one edge per line, under a header that calls two columns source and target."
        )
    return columns[:2]


def _may_be_another_layout(table: Table) -> bool:
    """An edge_index, an adjacency matrix, or a list whose first column counts the rows."""
    if len(table) == 2 or all(column.is_flags for column in table.columns):
        return True
    first = table.columns[0].numbers
    return first is not None and first[0] in (0, 1) and bool((np.diff(first) == 1).all())
