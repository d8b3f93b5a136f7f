"""What a file holds, whatever its format: a table of columns, or one array."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import InputError, listing
from calkit.io import names
from calkit.io.formats.cells import ROUNDED, Cells, is_word, parse_keys, parse_numbers, to_arrow, to_numpy
from calkit.io.spec import FileSpec


@dataclass(eq=False)
class Column:
    name: str | None  # None in a table without a header
    cells: Cells
    place: int = 0
    item: int | None = None  # its place in the lists, if the column was split off a column of lists
    stored_as_index: bool = False

    def __str__(self) -> str:
        """As users name it: by its number from 1 if it has no name."""
        return self.name or str(self.place + 1)

    def __repr__(self) -> str:
        return f"column {str(self)!r}"

    def is_called(self, pattern: str) -> bool:
        return self.item is None and names.is_called(self.name or "", pattern)

    @cached_property
    def sample(self) -> list[str]:
        """The first cells, less the empty ones."""
        return [str(cell).strip() for cell in self.cells[:100].to_pylist() if cell not in (None, "")]

    def mentions(self, mark: str) -> bool:
        """Whether one of the first cells has this character."""
        return (
            pa.types.is_string(self.cells.type)
            and pc.any(pc.match_substring(self.cells[:1000], mark)).as_py()
        )

    @cached_property
    def text(self) -> Cells:
        text = self.cells.cast(pa.string())
        return text.fill_null(to_arrow([""])[0]) if text.null_count else text

    @cached_property
    def keys(self) -> Cells:
        """The cells as ids or labels: int64 or text."""
        if (
            pa.types.is_floating(self.cells.type)
            and (np.spacing(abs(to_numpy(self.cells.drop_null()))) > 1).any()
        ):
            raise InputError(f"an id in {self!r} {ROUNDED}")
        if not self.cells.null_count and pa.types.is_primitive(self.cells.type):
            with suppress(pa.ArrowException):
                return self.cells.cast(pa.int64())
        return parse_keys(self.text)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """float64 values with NaN where one is missing, or None if some cell is no number."""
        if pa.types.is_string(self.cells.type):
            return parse_numbers(self.text)
        with suppress(pa.ArrowException):
            return to_numpy(self.cells.cast(pa.float64(), safe=False))
        return None

    def require_numbers(self) -> np.ndarray:
        if self.numbers is not None:
            return self.numbers
        for row, cell in enumerate(self.text.to_pylist(), 1):
            if is_word(cell.strip()):
                raise InputError(f"{self!r} has {cell[:60]!r} in data row {row}, where a number is needed.")
        raise InputError(f"the commas in {self!r} may mark decimals or thousands. Write 1250.5 or 1.25.")

    def numbers_at(self, rows: slice) -> np.ndarray:
        return self.require_numbers()[rows]

    @cached_property
    def is_text(self) -> bool:
        """Whether it holds words, as opposed to numbers of which some are spoilt."""
        return self.numbers is None and 2 * sum(map(is_word, self.sample)) > len(self.sample)

    @cached_property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((np.floor(self.numbers) < self.numbers).any())

    @property
    def is_flags(self) -> bool:
        return self.numbers is not None and bool(((self.numbers == 0) | (self.numbers == 1)).all())

    @cached_property
    def could_be_ids(self) -> bool:
        if self.is_fractional or pa.types.is_nested(self.cells.type):
            return False
        return len(pc.unique(self.cells)) == len(self.cells)

    @cached_property
    def is_index(self) -> bool:
        """Whether it holds the row labels that pandas or R wrote."""
        if self.name is not None and re.fullmatch(r"|Unnamed: [\d.]+|__index_level_\d+__", self.name, re.I):
            return not self.is_fractional
        return self.stored_as_index or (self.is_called("index|idx|level0") and self.could_be_ids)


@dataclass
class Table:
    columns: list[Column]
    file: FileSpec
    blank_lines: dict[int, int] = field(default_factory=dict)  # by their place among the rows
    array: str = ""  # describes the array that it was made of, if any

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    @property
    def has_header(self) -> bool:
        return self.columns[0].name is not None

    @cached_property
    def has_fractions(self) -> bool:
        return any(column.is_fractional for column in self.columns)

    @cached_property
    def by_name(self) -> dict[str, list[Column]]:
        found: dict[str, list[Column]] = {}
        for column in self.columns:
            found.setdefault(str(column), []).append(column)
        return found

    def matching(self, pattern: str) -> list[Column]:
        """The columns with this name; failing that, those that match it with * and ?, in any letter case."""
        loose = (c for c in self.columns if fnmatchcase(str(c).casefold(), pattern.casefold()))
        return self.by_name.get(pattern) or list(loose)

    def select(self, patterns: Sequence[str]) -> list[Column]:
        for pattern in patterns:
            if not self.matching(pattern):
                raise InputError(f"it has no column {pattern!r}, only {listing(self.columns, 16)}.")
        return list(dict.fromkeys(column for pattern in patterns for column in self.matching(pattern)))

    def without(self, *dropped: Column | None) -> list[Column]:
        """The other columns, less those that the user skips."""
        gone = {*dropped, *self.select(self.file.skip)}
        return [column for column in self.columns if column not in gone]

    @cached_property
    def chosen(self) -> list[Column]:
        """The columns that the user asked for."""
        kept = set(self.without())
        return [column for column in self.select(self.file.use) if column in kept]

    def called(self, *patterns: str) -> list[Column]:
        """The columns whose names fit the first pattern that any fits."""
        return next(filter(None, ([c for c in self.without() if c.is_called(p)] for p in patterns)), [])

    def transposed(self) -> "Table":
        """For lists that were written along lines."""
        rows = zip(*(column.text.to_pylist() for column in self.columns), strict=True)
        return Table([Column(None, to_arrow(row), place) for place, row in enumerate(rows)], self.file)


@dataclass
class Array:
    values: Any  # a NumPy array or a SciPy sparse array
    ids: Cells | None = None
    columns: list[str] | None = None
    title: str = "an array"
    weights: np.ndarray | None = None  # beside a list of edges

    def __str__(self) -> str:
        return f"{self.title} of shape {list(self.values.shape)}{'' if self.ids is None else ', with ids'}"

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.values, np.ndarray)
