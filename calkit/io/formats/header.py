"""Whether the first row names the columns. DuckDB would take a first edge between names for a header."""

import warnings
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import CalibrationWarning, InputError, listing
from calkit.io import names
from calkit.io.formats.cells import MISSING, Cells, as_typed, is_word, to_arrow, to_numpy
from calkit.io.formats.table import Column, Table
from calkit.io.spec import FileSpec

SAMPLE_ROWS = 20
Row = tuple[str, ...]


def is_empty(cells: Cells) -> np.ndarray:
    return (to_numpy(pc.binary_length(cells)) == 0) | to_numpy(pc.ascii_is_space(cells))


def split_header(columns: list[Cells], file: FileSpec, known: Cells | None, first_line: int = 1) -> Table:
    """A table of these columns of text, without titles, header, and empty rows and columns."""
    blank = is_empty(columns[0])
    for cells in columns[1:]:
        blank = blank & is_empty(cells) if blank.any() else blank
    if blank.all():
        return Table([Column(None, to_arrow([]))], file)
    filled = {i: c for i, c in enumerate(columns) if c[0].as_py().strip() or not is_empty(c).all()}
    columns = [cells.filter(to_arrow(~blank)) if blank.any() else cells for cells in filled.values()]
    rows = list(zip(*(as_typed(cells[:SAMPLE_ROWS]).to_pylist() for cells in columns), strict=True))
    # A spreadsheet pads titles with empty cells. Above one column, only a usual name marks their end.
    ends = [row[-1] for row in rows] if len(columns) > 1 else [names.is_usual(row[0]) for row in rows[:3]]
    for top in dict.fromkeys((next((place for place, end in enumerate(ends) if end), 0), 0)):
        body = [cells[top + 1 :] for cells in columns]
        if verdict := _is_header(rows[top], rows[top + 1 :], body, file, known):
            break
    if verdict is None:
        advice = "Say which with FILE::header=yes or FILE::header=no."
        raise InputError(f"the first row, {listing(rows[0])}, may be a header or data. {advice}")
    above = int(np.flatnonzero(~blank)[top]) + 1 if verdict else 0
    parts = zip(rows[top], body, filled, strict=True) if verdict else zip(repeat(None), columns, filled)
    blank_lines = {row: first_line + above + row for row in np.flatnonzero(blank[above:]).tolist()}
    return Table([Column(*part) for part in parts], file, blank_lines)


def _is_header(
    row: Row, below: list[Row], body: list[Cells], file: FileSpec, known: Cells | None
) -> bool | None:
    """None if it cannot be told."""
    words = [cell for cell in row if is_word(cell)]
    numbers = [cell for cell in row if not is_word(cell) and cell.casefold() not in MISSING]
    if file.header or {*file.use, *file.skip, file.id, file.weight}.intersection(words):
        return file.header != "no"
    if numbers and _counts_columns(row, len(numbers), below):
        return True
    if not words or (len(row) > 1 and all(map(names.is_usual, row))):  # even where a node is called "target"
        return bool(words)
    has_words = [any(map(is_word, cells)) for cells in zip(*below, strict=True)] or [True] * len(row)
    if not numbers and any(is_word(cell) and not wordy for cell, wordy in zip(row, has_words, strict=True)):
        return True
    if _occur(words, [known, *(cells for cells, wordy in zip(body, has_words, strict=True) if wordy)]):
        return False
    # One unknown word may be a misspelt id; a whole row of them is no data.
    if any(map(names.is_usual, words)) or (known is not None and len(words) == len(row) > 1):
        return True
    return False if numbers else None


def _counts_columns(row: Row, count: int, below: list[Row]) -> bool:
    """Whether the row ends in 0, 1, 2, ..., which pandas writes above columns without names."""
    if row[-count:] != tuple(map(str, range(count))):
        return False
    cells = [cell for other in below for cell in other[-count:]]
    fractions = Column(None, to_arrow(cells)).is_fractional and not any(
        c.lstrip("-").isdigit() for c in cells
    )
    if fractions and row in (("0",), ("0", "1")):
        message = f"A first row of {','.join(row)} is read as pandas' header. If not, pass FILE::header=no."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
    return fractions or row[0] == ""


def _occur(words: list[str], columns: list[Cells | None]) -> bool:
    """In any letter case. A word that is data soon occurs again, so the first cells are searched first."""
    wanted = pc.utf8_lower(to_arrow(words))
    texts = [cells for cells in columns if cells is not None and pa.types.is_string(cells.type)]
    parts = (cells[at : at + 100_000] for cells in texts for at in range(0, len(cells), 100_000))
    return any(pc.any(pc.is_in(pc.utf8_lower(as_typed(part)), wanted)).as_py() for part in parts)
