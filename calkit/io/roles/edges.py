"""Edge lists, edge_index arrays and adjacency matrices."""

import re
import warnings

import numpy as np

from calkit.errors import CalibrationWarning, InputError, listing
from calkit.io import names
from calkit.io.formats.cells import Cells, to_arrow
from calkit.io.formats.table import Array, Column, Table
from calkit.io.roles.columns import summary

MOST_UNNAMED_COLUMNS = 4  # the two ends, a weight and a time


def as_edges(table: Table | Array) -> tuple[list[Cells], str]:
    """The ids of the sources and of the targets, and a summary. Weights are not read."""
    if isinstance(table, Array):
        return _from_array(table), str(table)
    if not len(table):
        warnings.warn(f"{table.file.path} has no edges: every node is isolated.", CalibrationWarning, 2)
        return [to_arrow(np.arange(0))] * 2, "no rows"
    if len(table) == 2 and len(table.columns) > MOST_UNNAMED_COLUMNS and not table.has_header:
        table = table.transposed()  # an edge_index that was written as two long lines
    ends = table.chosen or (_named_ends(table) if table.has_header else _unnamed_ends(table))
    if len(ends) != 2:
        advice = "Name them with FILE::SOURCE,TARGET."
        raise InputError(f"it is unclear which two of {listing(table.columns)} are an edge's ends. {advice}")
    return [end.keys for end in ends], summary(table, ends)


def _from_array(array: Array) -> list[Cells]:
    values, shape = array.values, array.values.shape
    is_square = len(shape) == 2 and shape[0] == shape[1] and (array.is_sparse or shape[0] > 2)
    if is_square and (array.is_sparse or values.dtype.kind in "bf" or np.isin(values, (0, 1)).all()):
        ends = [to_arrow(end) for end in values.nonzero()]
        return ends if array.ids is None else [array.ids.take(end) for end in ends]
    if len(shape) != 2 or 2 not in shape or array.is_sparse:
        raise InputError(f"edges have the shape [2, E], [E, 2] or [N, N], but it has {array}.")
    return [Column(None, to_arrow(end)).keys for end in (values if shape[0] == 2 else values.T)]


def _named_ends(table: Table) -> list[Column]:
    sources, targets = table.called(names.SOURCE, "start"), table.called(names.TARGET, "end")
    if len({kind for end in sources + targets for kind in re.findall(r"_ID\((.*)\)$", str(end))}) > 1:
        return []  # Neo4j's two kinds of node may share ids
    if sources and targets:
        return sources + targets
    others = table.without()
    return [c for c in others if len(others) == 2 or not (c.is_index or c.is_called("weights?|time(stamp)?"))]


def _unnamed_ends(table: Table) -> list[Column]:
    columns = table.without()
    if len(columns) > 2 and not columns[2].is_fractional:
        # It may be an edge_index, an adjacency matrix, or a list whose first column counts the rows.
        first = columns[0].numbers
        counts = first is not None and first[0] in (0, 1) and (np.diff(first) == 1).all()
        if counts or len(table) == 2 or all(column.is_flags for column in columns):
            return []
    return columns[:2] if len(columns) <= MOST_UNNAMED_COLUMNS else []
