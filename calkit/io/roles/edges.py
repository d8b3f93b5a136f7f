"""Edge lists, edge_index arrays and adjacency matrices."""

import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calkit.errors import CalibrationWarning, InputError, listing
from calkit.graph.convert import scipy_entries
from calkit.graph.weights import first_wrong, wrong_weight
from calkit.io import names
from calkit.io.formats.cells import to_arrow
from calkit.io.formats.table import Array, Column, Table
from calkit.io.roles.columns import only, summary
from calkit.io.spec import FileSpec

MOST_UNNAMED_COLUMNS = 4  # the two ends, a weight and a time
_NO_END = "|".join(
    [names.EDGE_WEIGHT, names.SOURCE_TYPE, names.TARGET_TYPE, names.RELATION, "type|time(stamp)?"]
)


@dataclass
class EdgeList:
    """The ids of the sources and of the targets, and any weights. An array has a `title` and no `table`."""

    file: FileSpec
    ends: list[Column]
    table: Table | None = None
    title: str = ""
    weights: np.ndarray | None = None
    used: list[Column] = field(default_factory=list)  # beside the ends
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ends[0].cells)

    def __str__(self) -> str:
        read = self.title if self.table is None else summary(self.table, self.ends + self.used)
        return "; ".join([read, *self.notes])

    def at(self, rows: np.ndarray) -> "EdgeList":
        ends = [Column(end.name, end.cells.take(to_arrow(rows)), end.place) for end in self.ends]
        return replace(self, ends=ends, weights=None if self.weights is None else self.weights[rows])

    def weigh(self, weights: np.ndarray, origin: str) -> None:
        if weights.dtype.kind not in "biuf" or weights.shape not in ((len(self),), (len(self), 1)):
            raise InputError(f"it has {len(self):,} edges, but {origin} is not one number for each.")
        self.weights = weights.ravel().astype(np.float64, copy=False)
        if (row := first_wrong(self.weights)) is not None:
            source, target = (end.keys[row].as_py() for end in self.ends)
            fault = wrong_weight(f"edge {row + 1}, from {source!r} to {target!r},", self.weights[row])
            raise InputError(f"{fault} To ignore the weights, pass FILE::weight=none.")
        self.notes.append(f"edge weights from {origin}")


def as_edges(table: Table | Array, file: FileSpec, weighted: bool, typed: bool) -> EdgeList:
    """A column has the weights only if it is called so, or if the file's weight= names it."""
    weighted = weighted and file.weight != "none"
    if isinstance(table, Array):
        return _from_array(table, file, weighted)
    if not len(table):
        warnings.warn(f"{table.file.path} has no edges: every node is isolated.", CalibrationWarning, 2)
        empty = [Column(column.name, to_arrow(np.arange(0))) for column in (table.columns * 2)[:2]]
        return EdgeList(file, empty, title="no rows")
    if len(table) == 2 and len(table.columns) > MOST_UNNAMED_COLUMNS and not table.has_header:
        table = table.transposed()  # an edge_index that was written as two long lines
    weights = (
        table.called(names.EDGE_WEIGHT) if file.weight in (None, "none") else table.select([str(file.weight)])
    )
    ends = table.chosen or (
        _named_ends(table, weights, typed) if table.has_header else _unnamed_ends(table, weights)
    )
    if len(ends) != 2:
        advice = "Name them with FILE::SOURCE,TARGET."
        raise InputError(f"it is unclear which two of {listing(table.columns)} are an edge's ends. {advice}")
    edges = EdgeList(file, ends, table)
    if weights := [column for column in weights if weighted and column not in ends]:
        edges.used.append(column := only(weights, "edge weights", "weight=COLUMN"))
        edges.weigh(column.require_numbers(), repr(column))
    return edges


def _from_array(array: Array, file: FileSpec, weighted: bool) -> EdgeList:
    values, shape, weights = array.values, array.values.shape, array.weights
    if (
        len(shape) == 2
        and shape[0] == shape[1]
        and (array.is_sparse or shape[0] > 2)
        and values.dtype.kind in "biuf"
    ):
        places, weights = scipy_entries(values if array.is_sparse else _as_sparse(values))
        ends = [to_arrow(end) if array.ids is None else array.ids.take(to_arrow(end)) for end in places]
    elif len(shape) != 2 or 2 not in shape or array.is_sparse:
        raise InputError(f"edges have the shape [2, E], [E, 2] or [N, N], but it has {array}.")
    else:
        ends = [to_arrow(end) for end in (values if shape[0] == 2 else values.T)]
    edges = EdgeList(file, [Column(None, end) for end in ends], title=str(array))
    if weights is not None and weighted:
        edges.weigh(weights, "its entries" if array.weights is None else "the array of weights")
    return edges


def _as_sparse(dense: np.ndarray) -> Any:
    import scipy.sparse

    return scipy.sparse.csr_array(dense.astype(np.float64) if dense.dtype == np.float16 else dense)


def _named_ends(table: Table, weights: list[Column], typed: bool) -> list[Column]:
    sources, targets = table.called(names.SOURCE, "start"), table.called(names.TARGET, "end")
    if (
        not typed
        and len({kind for end in sources + targets for kind in re.findall(r"_ID\((.*)\)$", str(end))}) > 1
    ):
        return []  # Neo4j's two kinds of node may share ids
    if sources and targets:
        return sources + targets
    others, file = table.without(), table.file
    named = [*weights, *(c for c in others if c.name in (file.source_type, file.relation, file.target_type))]
    named = named if len(others) - len(named) >= 2 else weights
    return [c for c in others if len(others) == 2 or not (c in named or c.is_index or c.is_called(_NO_END))]


def _unnamed_ends(table: Table, weights: list[Column]) -> list[Column]:
    columns = table.without(*weights)
    if len(columns) > 2 and not columns[2].is_fractional:
        # It may be an edge_index, an adjacency matrix, or a list whose first column counts the rows.
        first = columns[0].numbers
        counts = first is not None and first[0] in (0, 1) and (np.diff(first) == 1).all()
        if counts or len(table) == 2 or all(column.is_flags for column in columns):
            return []
    return columns[:2] if len(columns) <= MOST_UNNAMED_COLUMNS else []
