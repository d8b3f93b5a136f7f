"""NumPy has no hook for its results, so code that makes large arrays asks for them here."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from calkit.spill.job import current

_CHUNK = 1 << 20  # entries at a time, which bounds the temporary arrays
_PLACE_BITS = 35  # enough for the most edges, and the other 29 for the most nodes


def empty(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, in a file if it is large and the job spills."""
    size, job = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize, current()
    if job is None or size < job.least:
        return np.empty(shape, dtype)
    return job.folder.allocate(size).view(dtype).reshape(shape)


def chunks(count: int, width: int = 1) -> Iterator[slice]:
    """Slices of so many rows, of `width` entries each."""
    size = max(_CHUNK // max(width, 1), 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def stable_order(nodes: np.ndarray) -> np.ndarray:
    """`argsort` for numbers of nodes. It sorts in place, which reads and writes a file in long runs."""
    keys = empty(len(nodes), np.uint64)
    for part in chunks(len(nodes)):
        keys[part] = nodes[part].astype(np.uint64) << _PLACE_BITS | np.arange(
            part.start, part.stop, dtype="u8"
        )
    keys.sort()
    keys &= (1 << _PLACE_BITS) - 1
    return keys.view(np.int64)
