"""Which nodes a job has, and putting each file's rows in their order."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from calkit.errors import CalibrationWarning, InputError
from calkit.io.arrow import Cells
from calkit.io.labels import UNKNOWN, Labels
from calkit.io.matrices import Matrix
from calkit.io.nodes import Nodes
from calkit.utils import checks


def nodes_of_rows(origin: str, rows: Matrix | Labels) -> Nodes:
    """One node per row."""
    checks.require_within(len(rows), checks.MAX_NODES, "rows")
    if rows.ids is not None:
        return Nodes.of(origin, rows.ids)
    if gaps := [row for row in rows.blank_rows if row < len(rows)]:
        # pandas writes a row of NaN as an empty one.
        message = f"{origin} has no ids and its data row {gaps[0] + 1} is empty, so the later nodes move up."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
    return Nodes(len(rows), origin)


def nodes_of_edges(origin: str, ends: Cells, labelled: Nodes | None) -> Nodes:
    """The nodes that have an edge or a label."""
    linked = Nodes.of(origin, ends)
    if labelled is None:
        if not len(linked):
            raise InputError("it has no edges, and no other file says which nodes there are.")
        return linked
    if labelled.given_ids is None or not len(linked):
        return labelled
    if pa.types.is_integer(labelled.ids.type) and pa.types.is_string(linked.ids.type):
        words = linked.ids.filter(pc.invert(pc.match_substring_regex(linked.ids, r"^-?\d+$")))
        if len(words):
            raise InputError(
                f"it has the node {words[0].as_py()!r}, but the ids in {labelled.origin} are integers."
            )
    nodes = Nodes.of(f"{labelled.origin} and {origin}", labelled.ids, linked.ids)
    if len(nodes) == len(labelled) + len(linked):
        raise InputError(
            f"none of its nodes, such as {linked.name(0)!r}, is among those of {labelled.origin}, "
            f"such as {labelled.name(0)!r}."
        )
    return nodes


def align_rows(matrix: Matrix, nodes: Nodes) -> tuple[Any, np.ndarray]:
    """The matrix with node i in row i, and the node of each row as it came."""
    order = nodes.join(matrix.ids, len(matrix), complete=True)
    values = (
        matrix.values.tocsr() if hasattr(matrix.values, "tocsr") else checks.as_tensor(matrix.values, "it")
    )
    if isinstance(values, Tensor) and values.is_floating_point():
        _require_finite(values, nodes, order)
    return values if (np.diff(order) > 0).all() else values[np.argsort(order)], order.copy()


def _require_finite(values: Tensor, nodes: Nodes, order: np.ndarray) -> None:
    if not np.isfinite(checks.largest_magnitude(values)):
        row = checks.first_true(~values.isfinite())
        raise InputError(f"the row of node {nodes.name(order[row])!r} has an empty cell, NaN or infinity.")


def align_labels(values: np.ndarray, source: Labels | Matrix, nodes: Nodes) -> Tensor:
    """The labels of all nodes; -1 for those that the file leaves out."""
    rows, blanks = len(values), [row for row in source.blank_rows if row < len(nodes)]
    if source.ids is None and rows + len(blanks) == len(nodes):
        # Where rows count by position, a blank one is a node without a label.
        order = np.delete(nodes.join(None, len(nodes)), blanks)
    else:
        order = nodes.join(source.ids, rows)
    labels = np.full((len(nodes), *values.shape[1:]), UNKNOWN, np.int64)
    labels[order] = values
    return torch.from_numpy(labels)
