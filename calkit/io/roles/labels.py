"""Labels, as numbers or names, and the classes that they stand for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calkit.errors import CalibrationWarning, InputError, listing
from calkit.io import names
from calkit.io.formats.cells import MISSING, distinct, parse_whole
from calkit.io.formats.table import Column
from calkit.io.roles.columns import FEW_ROWS
from calkit.utils import checks

UNKNOWN = -1
UNKNOWN_NUMBERS = (UNKNOWN, -100)  # the second is torch's ignore_index
_MINUS_ONE = "the label -1 may be a class or mean unknown. If it means unknown, pass FILE::unknown=-1."


@dataclass
class Labels:
    """Row r has the label words[codes[r]], which is empty if it is known to be unknown."""

    codes: np.ndarray
    words: list[str]

    @staticmethod
    def of(column: Column, unknown: Sequence[str] = ()) -> "Labels":
        values, codes = distinct(column.keys)
        words = ["" if word in unknown else word for word in values.cast(pa.string()).to_pylist()]
        # Where some numbers are missing, pandas writes 3 as 3.0, and NumPy writes the gaps as nan.
        words = [word if (n := parse_whole(word.removeprefix("+"))) is None else str(n) for word in words]
        gaps = ("nan", "NaN") if _are_integers(set(words) - {"", "nan", "NaN"}) else ()
        return Labels(codes, ["" if word in (*unknown, *gaps) else word for word in words])

    @property
    def present(self) -> set[str]:
        """The words that can only be classes."""
        return set(self.words) - {"", *map(str, UNKNOWN_NUMBERS)}

    def own_classes(self) -> list[str]:
        """The classes that occur, in sorted order, with spellings that differ only in letter case merged."""
        classes = {names.fold(word): word for word in sorted(self.present, reverse=True)}.values()
        checks.require_within(len(classes), checks.MAX_CLASSES, "classes")
        if len(classes) == len(self.codes) > FEW_ROWS:  # such as the captions that Gephi calls Label
            raise InputError("no label occurs twice. Name the column of classes with FILE::COLUMN.")
        for word in (word for word in classes if word.casefold() in MISSING):
            message = (
                f"The label {word!r} is read as a class. If it means unknown, pass FILE::unknown={word}."
            )
            warnings.warn(message, CalibrationWarning, stacklevel=2)
        return sorted(classes, key=int if _are_integers(self.present) else names.fold)

    def classes(self, columns: Sequence[str], count: int) -> list[str]:
        """What to call `count` columns of scores with this header; empty if it cannot be told."""
        if not count:
            return self.own_classes()
        bare = names.undecorated(columns)
        for titles in (bare, list(columns)):
            if titles and -1 not in names.places(list(self.present), titles):
                return titles
        if not _are_integers(set(bare)):
            return bare
        words = {word for word in self.present if word.casefold() not in MISSING}
        return list(map(str, range(count))) if _are_integers(words) else []

    def classes_by_scores(self, scores: np.ndarray) -> list[str]:
        """Unnamed columns stand for the sorted classes only if each is highest for its own class."""
        classes, centred = self.own_classes(), scores - scores.mean(1, keepdims=True)
        if len(classes) == scores.shape[1]:
            labels = self.numbered(classes)
            means = np.stack([centred[labels == place].mean(0) for place in range(len(classes))])
            if (means.argmax(0) == np.arange(len(classes))).all():
                return classes
        advice = "List them in the order of the columns with --classes."
        raise InputError(
            f"it has the classes {listing(classes)}, but the scores do not name theirs. {advice}"
        )

    def require_clear_minus_one(self, classes: Sequence[str]) -> None:
        """Refuse -1 and 1 for two classes, -1, 0 and 1 for three, and so on."""
        signed = list(map(str, range(-1, len(classes) - 1) if len(classes) > 2 else (-1, 1)))
        if set(self.words) - {""} == set(signed) and "-1" not in classes:
            raise InputError(f"{_MINUS_ONE} If it is a class, pass --classes={','.join(signed)}.")

    def numbered(self, classes: Sequence[str]) -> np.ndarray:
        """Each row's class, or -1. Labels are the names of the classes, or else their numbers."""
        numbers, present = list(map(str, range(len(classes)))), sorted(self.present)
        by_number = -1 in names.places(present, classes) and _are_integers(self.present)
        found = dict(
            zip(self.words, names.places(self.words, numbers if by_number else classes), strict=True)
        )
        if strays := [word for word in present if found[word] == -1]:
            stray = max(strays, key=lambda word: parse_whole(word) is None)
            raise InputError(
                f"the label {stray!r} is none of the classes, {listing(classes)}, numbered from 0 to "
                f"{len(classes) - 1}. Pass --classes or, if it means unknown, FILE::unknown={stray}."
            )
        return np.array([found[word] for word in self.words], np.int64)[self.codes]


def _are_integers(words: set[str]) -> bool:
    return all(word == str(parse_whole(word)) for word in words)


def as_flags(values: np.ndarray, unknown: Sequence[str]) -> np.ndarray:
    """Several labels per row, each 0, 1 or -1 (unknown)."""
    if (values == -1).any() and not (values == 0).any() and "-1" not in unknown:
        raise InputError(f"{_MINUS_ONE} Write negatives as 0.")
    gaps = np.isnan(values) | np.isin(values, [*UNKNOWN_NUMBERS, *filter(None, map(parse_whole, unknown))])
    for row, place in np.argwhere(~gaps & (values != 0) & (values != 1))[:1]:
        raise InputError(
            f"data row {row + 1} has the label {values[row, place]:g}, not 0, 1 or -1 (unknown)."
        )
    return np.where(gaps, UNKNOWN, values == 1).astype(np.int64)
