"""The decisions that `calkit apply` wrote for a rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from calkit.errors import InputError, listing
from calkit.io.formats.table import Array, Table
from calkit.io.names import ANSWERED, FLAGGED, IN_SET
from calkit.io.roles.columns import Rows, rows_of
from calkit.io.roles.node_sets import members


@dataclass
class Decisions:
    """As in a `calkit.rules.Decision`."""

    form: Literal["sets", "answers", "flags"]
    chosen: Tensor
    positive: int | None


def as_decisions(
    content: Table | Array, classes: Sequence[str]
) -> tuple[Rows, Literal["sets", "answers", "flags"], int | None]:
    """Their rows, their form, and the class of any flags. The names of the columns say which they are."""
    flags = [f"{FLAGGED}_{name}" for name in classes]
    sets = [IN_SET] if isinstance(content, Array) else [f"{IN_SET}_{name}" for name in classes]
    for wanted in (sets, [ANSWERED], *([name] for name in flags)):
        if (rows := _named(content, wanted)) is not None:
            if wanted is sets and rows.values.shape[1:] == (len(classes),):
                return rows, "sets", None
            if wanted is not sets and rows.values.shape[1:] in ((), (1,)):
                rows.values = rows.values.ravel()
                return (
                    (rows, "flags", flags.index(wanted[0])) if wanted[0] in flags else (rows, "answers", None)
                )
    raise InputError(
        f"it has no decisions. They are called {ANSWERED!r}, or {FLAGGED}_CLASS, or {IN_SET}_CLASS for each "
        f"of {listing(classes)}, as `calkit apply` writes them to any file but a .npy."
    )


def _named(content: Table | Array, wanted: list[str]) -> Rows | None:
    if isinstance(content, Array):
        is_it = [content.title] == list(map(repr, wanted)) and content.values.dtype == bool
        return Rows(content.values, content.ids, str(content)) if is_it else None
    by_name = {column.name: column for column in content.chosen or content.columns}
    if not by_name.keys() >= set(wanted):
        return None
    values = np.stack([members(by_name[name], "decisions", []) for name in wanted], axis=1)
    return rows_of(content, by_name[wanted[0]], values)
