"""Predictions split by a column of group names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from calkit.errors import InputError
from calkit.metrics.bins import Integers
from calkit.metrics.predictions import Predictions

MISSING = "(missing)"


def split_by_group(predictions: Predictions, groups: Any) -> Iterator[tuple[Any, Predictions]]:
    """Each group that has a scored row, in order of name. Rows with None or NaN come last, as one group."""
    column = _as_column(groups, predictions.n)
    names, codes = _encoded(column if predictions.rows is None else column[predictions.rows.numpy()])
    ends = np.bincount(codes).cumsum()
    for name, items in zip(names, np.split(codes.argsort(kind="stable"), ends[:-1]), strict=True):
        part = predictions.subset(items)
        if part.labels.max() >= 0:
            yield name, part


def group_codes(groups: Any, n: int) -> tuple[list[Any], Integers]:
    """The distinct names in order, and each of the n rows' position among them."""
    return _encoded(_as_column(groups, n))


def _as_column(groups: Any, n: int) -> np.ndarray:
    if isinstance(groups, Tensor):
        groups = groups.numpy(force=True)
    # As objects, so that NumPy does not turn a list's NaN into the text "nan".
    column = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
    if column.shape not in ((n,), (n, 1)):
        raise InputError(f"groups has the shape {list(column.shape)}, but [{n}] is needed: a name per row.")
    return column.reshape(n)


def _encoded(column: np.ndarray) -> tuple[list[Any], Integers]:
    """The distinct names in order, as JSON can hold them, and each row's position among them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        values = pa.array(column, from_pandas=True)
        distinct = values.unique().sort()
        codes = pc.index_in(values, distinct).to_numpy()
    except pa.ArrowException as error:
        raise InputError(f"groups must be all strings or all numbers: {error}") from error
    names = [MISSING if name is None else name for name in distinct.to_pylist()]
    return [name if isinstance(name, int | float) else str(name) for name in names], codes
