"""A table as it stands in a file, whatever the format, and which of its columns holds the ids."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import InputError
from calkit.io import names
from calkit.io.arrow import Cells, to_arrow, to_numpy
from calkit.io.cells import MISSING, is_word, parse_keys, parse_numbers


@dataclass(eq=False)
class Column:
    name: str | None  # None in a table without a header
    cells: Cells
    place: int = 0

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.place + 1}"

    def is_called(self, choices: Sequence[str]) -> bool:
        return self.name is not None and names.squash(self.name) in choices

    @cached_property
    def text(self) -> Cells:
        text = self.cells.cast(pa.string())
        return text.fill_null("") if text.null_count else text

    @cached_property
    def keys(self) -> Cells:
        """The cells as ids or labels: int64 or text."""
        if not self.cells.null_count and not pa.types.is_string(self.cells.type):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return self.cells.cast(pa.int64())
        return parse_keys(self.text)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """float64 values with NaN where one is missing, or None if some cell is no number."""
        if not pa.types.is_string(self.cells.type):
            with suppress(pa.ArrowNotImplementedError):
                return to_numpy(self.cells.cast(pa.float64(), safe=False))
        return parse_numbers(self.text)

    def require_numbers(self) -> np.ndarray:
        if self.numbers is not None:
            return self.numbers
        cells = [cell.strip() for cell in self.text.to_pylist()]
        odd = (row for row, cell in enumerate(cells) if is_word(cell) or not cell.isascii())
        row = next(odd, None)
        if row is None:
            example = next((cell for cell in cells if "," in cell), cells[0])
            raise InputError(
                f"in {self}, the comma of {example!r} may mark decimals or thousands. Use points."
            )
        raise InputError(f"{self} has {cells[row][:60]!r} in data row {row + 1}, where a number is needed.")

    @cached_property
    def is_prose(self) -> bool:
        """Whether this is a column of words, as opposed to numbers of which some are spoilt."""
        if self.numbers is not None:
            return False
        head = [cell.strip() for cell in self.text[:100].to_pylist()]
        words = sum(is_word(cell) and any(map(str.isalpha, cell)) for cell in head)
        return 2 * words > sum(cell.casefold() not in MISSING for cell in head)

    def mentions(self, mark: str) -> bool:
        """Whether one of the first cells has this character."""
        is_text = pa.types.is_string(self.cells.type)
        return is_text and bool(pc.any(pc.match_substring(self.cells[:1000], mark)).as_py())

    @cached_property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((np.abs(self.numbers - np.rint(self.numbers)) > 0).any())

    @property
    def is_flags(self) -> bool:
        return self.numbers is not None and bool(((self.numbers == 0) | (self.numbers == 1)).all())

    @property
    def is_distinct(self) -> bool:
        return len(pc.unique(self.cells)) == len(self.cells)


@dataclass
class Table:
    columns: list[Column]
    # Where blank rows stood among the rows. In a table without ids they may be missing labels.
    blank_rows: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    @property
    def has_header(self) -> bool:
        return self.columns[0].name is not None

    @property
    def index(self) -> Column | None:
        """The row labels that pandas or R wrote."""
        return next((c for c in self.columns if c.is_called(names.INDEX) and not c.is_fractional), None)

    def called(self, choices: Sequence[str]) -> Column | None:
        """The column with the earliest of these names."""
        found = {names.squash(c.name): c for c in reversed(self.columns) if c.name is not None}
        return next((found[name] for name in choices if name in found), None)

    def without(self, *dropped: Column | None) -> list[Column]:
        return [column for column in self.columns if column not in dropped]

    def row(self, place: int) -> Column:
        """A list that was written along a line."""
        return Column(None, to_arrow([column.text[place].as_py() for column in self.columns]))

    def named_ids(self) -> Column | None:
        """The column whose name says that it holds ids. A class called "name" has fractional scores."""
        others = (c for c in self.columns if c.name and names.names_ids(c.name) and not c.is_fractional)
        return self.called(names.ID[:2]) or min(others, key=_rank_as_ids, default=None)

    @staticmethod
    def from_array(array: np.ndarray, ids: np.ndarray | None = None) -> "Table":
        if array.ndim not in (1, 2) or array.size == 0:
            raise InputError(f"a list or table is needed, but the array has the shape {list(array.shape)}.")
        vectors = array.reshape(len(array), -1).T
        columns = [Column(None if ids is None else str(i), to_arrow(v), i) for i, v in enumerate(vectors)]
        return Table(columns if ids is None else [Column("id", to_arrow(ids)), *columns])


def _rank_as_ids(column: Column) -> int:
    name = names.squash(column.name or "")
    # "name" comes last: it often stands beside the real ids.
    return names.ID.index(name) * 2 if name in names.ID else len(names.ID) * 2 - 3
