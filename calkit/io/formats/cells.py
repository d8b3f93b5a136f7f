"""Columns of cells in Arrow, and how they spell numbers, ids and missing values."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit import spill
from calkit.errors import InputError

type Cells = pa.Array | pa.ChunkedArray

MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "?")
FORMULA = r"'*[=+\-@\t\r]"  # text that a spreadsheet would run, which `apply` writes after an apostrophe
_NUMBER = re.compile(r"[-+\u2212]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)|true|false", re.IGNORECASE)
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+][0-9]{1,2})?", re.IGNORECASE)
ROUNDED = "is stored as a float, which has lost its last digits. Export such ids as integers or text."


def to_arrow(values: np.ndarray | Sequence[str]) -> pa.Array:
    """`pa.array` and Arrow's `to_numpy` would import pandas, which takes longer than a small job."""
    if not isinstance(values, np.ndarray) or values.dtype.kind in "US":
        builder = pa.lib.StringBuilder()
        builder.append_values(values.astype(str).tolist() if isinstance(values, np.ndarray) else values)
        return builder.finish()
    if not len(values):
        return pa.nulls(0, pa.from_numpy_dtype(values.dtype))
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    # One entry counts as contiguous whatever its stride, but not to Arrow.
    values = values.copy() if len(values) == 1 else values
    return pa.Array.from_dlpack(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))


def to_numpy(cells: Cells) -> np.ndarray:
    """Numbers or booleans, read-only. Among floats, nulls become NaN."""
    if pa.types.is_boolean(cells.type):
        return to_numpy(cells.cast(pa.uint8())).view(bool)
    if not len(cells):
        return np.empty(0, np.int8)
    cells = cells.fill_null(to_arrow(np.array([np.nan]))[0]) if cells.null_count else cells
    parts = [np.from_dlpack(chunk) for chunk in pa.chunked_array(cells).chunks if len(chunk)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, out=spill.empty(len(cells), parts[0].dtype))


def unzip(lists: Cells, width: int) -> list[Cells]:
    """One column per place in lists that all have this length. `list_element` is several times slower."""
    parts = [chunk.flatten() for chunk in pa.chunked_array(lists).chunks]
    return [pa.chunked_array([p.take(pa.arange(at, len(p), width)) for p in parts]) for at in range(width)]


def distinct(*columns: Cells) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, and the place among them of each cell, column after column."""
    if len({cells.type for cells in columns}) > 1:
        columns = tuple(cells.cast(pa.string()) for cells in columns)
    numbers = np.concatenate([to_numpy(cells) if cells.type == pa.int64() else [] for cells in columns])
    if len(numbers) and numbers.min() >= 0 and numbers.max() < len(numbers):  # these need no hashing
        occurs = np.bincount(numbers) > 0
        return to_arrow(np.flatnonzero(occurs)), (occurs.cumsum(dtype=np.int32) - 1)[numbers]
    # Hashing mostly waits for memory, so the columns are hashed side by side.
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda cells: pa.chunked_array(cells.dictionary_encode()).combine_chunks(), columns)
        encoded = pa.chunked_array(list(parts)).unify_dictionaries()
    return encoded.chunk(0).dictionary, np.concatenate([to_numpy(part.indices) for part in encoded.chunks])


def comparable(ids: Cells) -> Cells:
    """Unicode has two ways to write é, and systems differ in which they save."""
    is_plain = not pa.types.is_string(ids.type) or pc.all(pc.string_is_ascii(ids)).as_py()
    return ids if is_plain else pc.utf8_normalize(ids, "NFD")


def is_word(cell: str) -> bool:
    """Whether the cell is neither a number nor a missing value."""
    return cell.casefold() not in MISSING and not _NUMBER.fullmatch(cell)


def as_typed(words: Cells) -> Cells:
    """Text without padding, and without the apostrophe before a formula."""
    words = pc.utf8_trim_whitespace(words)
    if pc.any(pc.starts_with(words, "'")).as_py():
        return pc.replace_substring_regex(words, f"^'({FORMULA})", r"\1")
    return words


def parse_numbers(text: Cells) -> np.ndarray | None:
    """float64 values with NaN where one is missing, or None if some cell is no number."""
    with suppress(pa.ArrowInvalid):
        return to_numpy(text.cast(pa.float64()))
    if any(is_word(cell.strip()) for cell in text[:10].to_pylist()):
        return None
    text = pc.replace_substring(pc.ascii_lower(pc.utf8_trim_whitespace(text)), "\u2212", "-")
    # Commas beside points, or as in 980 and 1,250, may as well group thousands.
    grouped = pc.all(pc.match_substring_regex(text, r"^-?(0?|[1-9]\d{0,2}(,\d{3})*)$")).as_py()
    if not grouped and not pc.any(pc.match_substring(text, ".")).as_py():
        text = pc.replace_substring(text, ",", ".")
    for spelling, number in (("|".join(map(re.escape, MISSING)), "nan"), ("true", "1"), ("false", "0")):
        text = pc.replace_substring_regex(text, f"^({spelling})$", number)
    with suppress(pa.ArrowInvalid):
        return to_numpy(text.cast(pa.float64()))
    return None


def parse_keys(text: Cells) -> Cells:
    """Ids or labels: int64 if every cell is a whole number (7 or 7.0, but not 007), else text."""
    # A cast that fails is slow, so the first cells are tried first.
    if all(_WHOLE.fullmatch(cell) for cell in text[:100].to_pylist()):
        with suppress(pa.ArrowInvalid):
            integers = text.cast(pa.int64())
            if not pc.any(pc.match_substring_regex(text.filter(pc.starts_with(text, "0")), "^0.")).as_py():
                return integers
    # Spaces, line ends and the apostrophe sort below "(". Most ids have none, which is quick to see.
    buffers = (chunk.buffers()[2] or b"" for chunk in pa.chunked_array(text).chunks)
    if any(np.frombuffer(buffer, np.uint8).min(initial=255) < ord("(") for buffer in buffers):
        text = as_typed(text)
        for cell in text.filter(pc.match_substring(text, "\n"))[:1].to_pylist():
            raise InputError(f"the cell {cell[:40]!r} runs over several lines. Is a closing quote missing?")
    if any(parse_whole(cell) is None for cell in text[:100].to_pylist()):
        return text
    words, places = distinct(text)
    numbers = [parse_whole(word) for word in words.to_pylist()]
    return text if None in numbers else to_arrow(np.array(numbers, np.int64)[places])


def parse_whole(word: str) -> int | None:
    if not _WHOLE.fullmatch(word):
        return None
    number = Decimal(word)
    if abs(number) >= 2**53 and "." in word:  # from there on, float64 skips whole numbers
        raise InputError(f"{word} {ROUNDED}")
    return int(number) if abs(number) < 2**63 and number == int(number) else None
