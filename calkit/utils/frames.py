"""pandas objects, recognised without importing pandas: their values, and their rows joined by index."""

from typing import Any

import numpy as np

from calkit.errors import InputError


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def values_of(frame: Any) -> np.ndarray:
    """Nullable and mixed numeric columns become floats, with NaN where a value is missing."""
    array = frame.to_numpy()
    dtypes = list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]
    if array.dtype != object or not all(dtype.kind in "biuf" for dtype in dtypes):
        return array
    is_mask = all(dtype.kind == "b" for dtype in dtypes) and not frame.isna().to_numpy().any()
    return frame.to_numpy(bool) if is_mask else frame.to_numpy(np.float64, na_value=np.nan)


def aligned(scores: Any, **columns: Any) -> list[Any]:
    """Each of `columns`, which has a value for each row, in the order of the index of `scores`.

    Where either is no pandas object, rows go by position. A row that a column lacks is missing there.
    """
    return [
        _joined(column, scores.index, name) if is_pandas(scores) and is_pandas(column) else column
        for name, column in columns.items()
    ]


def aligned_nodes(scores: Any, **node_sets: Any) -> list[Any]:
    """Likewise for sets of nodes: a pandas mask is joined by index, and a pandas Index names rows."""
    return [_rows(nodes, scores, name) if is_pandas(scores) else nodes for name, nodes in node_sets.items()]


def require_node_order(scores: Any) -> None:
    """A graph's node i is row i, so an index that numbers the rows otherwise is ambiguous."""
    if is_pandas(scores) and scores.index.dtype.kind in "iu" and not scores.index.is_monotonic_increasing:
        numbers = np.sort(scores.index.to_numpy())
        if np.array_equal(numbers, np.arange(len(numbers))):
            raise InputError(
                "The index of the logits numbers the nodes in another order than their rows. Use "
                ".sort_index() if the graph goes by the index, or .to_numpy() if it goes by the rows."
            )


def _rows(nodes: Any, scores: Any, name: str) -> Any:
    if hasattr(type(nodes), "get_indexer"):
        if not nodes.isin(scores.index).all():
            raise InputError(
                f"{name} has {nodes[~nodes.isin(scores.index)][0]!r}, which the logits' index lacks."
            )
        return scores.index.isin(nodes)
    if not is_pandas(nodes) or not _is_mask(values_of(nodes)):
        return nodes
    return _joined(nodes.astype(bool), scores.index, name, fill_value=False)


def _is_mask(values: np.ndarray) -> bool:
    """More than two zeros and ones would repeat as indices."""
    return values.dtype == bool or (len(values) > 2 and bool(np.isin(values, (0, 1)).all()))


def _joined(column: Any, index: Any, name: str, **fill: Any) -> Any:
    if column.index.equals(index):
        return column
    unique = index.is_unique and column.index.is_unique
    if not (unique and (column.index.isin(index).all() or index.isin(column.index).all())):
        cause = "neither holds all of the other" if unique else "one of them has repeats"
        raise InputError(
            f"{name} and the logits have different pandas indices, and {cause}. "
            "Give them one index or, to match rows by position, use .to_numpy()."
        )
    return (column if fill else column.convert_dtypes()).reindex(index, **fill)
