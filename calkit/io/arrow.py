"""Moving data between NumPy and Arrow. Arrow's own converters import pandas, which takes 0.2 s."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

type Cells = pa.Array | pa.ChunkedArray


def to_arrow(values: np.ndarray | Sequence[str]) -> pa.Array:
    """A vector of numbers, or a list of words. Booleans become 0 and 1."""
    if not isinstance(values, np.ndarray):
        encoded = [word.encode() for word in values]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        return pa.StringArray.from_buffers(
            len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
        )
    if values.dtype.kind in "US":
        return to_arrow(values.astype(str).tolist())
    dtype = np.uint8 if values.dtype == bool else values.dtype.newbyteorder("=")
    values = np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _joined(cells: Cells) -> pa.Array:
    chunks = _chunks(cells)
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _chunks(cells: Cells) -> list[pa.Array]:
    return (cells.chunks or [pa.nulls(0, cells.type)]) if isinstance(cells, pa.ChunkedArray) else [cells]


def unzip(lists: Cells, width: int) -> list[Cells]:
    """One column per place in lists that all have this length."""
    parts = [chunk.flatten() for chunk in _chunks(lists)]
    return [
        pa.chunked_array([items.take(to_arrow(np.arange(place, len(items), width))) for items in parts])
        for place in range(width)
    ]


def distinct(*columns: Cells) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, and the place among them of each cell, column after column."""
    if len({cells.type for cells in columns}) > 1:
        columns = tuple(cells.cast(pa.string()) for cells in columns)
    # Hashing mostly waits for memory, so the columns are hashed side by side.
    with ThreadPoolExecutor() as pool:
        encoded = pa.chunked_array(list(pool.map(_encoded, columns))).unify_dictionaries()
    return encoded.chunk(0).dictionary, np.concatenate([to_numpy(part.indices) for part in encoded.chunks])


def _encoded(cells: Cells) -> pa.DictionaryArray:
    return _joined(cells.dictionary_encode())


def has_only(text: Cells, first: str, last: str) -> bool:
    """Whether every byte lies in this range. A slice is judged with the cells that were cut off."""
    buffers = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in _chunks(text))
    return all(ord(first) <= data.min() and data.max() <= ord(last) for data in buffers if len(data))


def to_numpy(cells: Cells) -> np.ndarray:
    """Numbers or booleans, read-only. Nulls become NaN."""
    if cells.null_count or not len(cells):
        return _joined(cells).to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(cells.type):
        return to_numpy(cells.cast(pa.uint8())).view(bool)
    return np.from_dlpack(_joined(cells))
