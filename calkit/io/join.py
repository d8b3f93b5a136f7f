"""The nodes of a job, and joining the rows of each file to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit import spill
from calkit.errors import InputError
from calkit.io import on_disk
from calkit.io.formats.cells import Cells, comparable, distinct, to_arrow, to_numpy
from calkit.io.roles.columns import Rows
from calkit.utils import checks

_NO_ID = "a row has an empty cell where a node's id is needed."


@dataclass
class Nodes:
    """Node i is the one with the i-th smallest id, so the order of a file's rows changes no result."""

    count: int
    origin: str  # the file that says which nodes exist
    given_ids: pa.Array | None = None
    kind: str = "node"  # what messages call one

    def __len__(self) -> int:
        return self.count

    def __str__(self) -> str:
        ids = (
            f"ids such as {self.name(0)!r}"
            if self.given_ids
            else f"no ids, so they are 0 to {self.count - 1}"
        )
        return f"the {self.count} {self.kind}s in {self.origin} ({ids})"

    @staticmethod
    def of(origin: str, *columns: Cells) -> "Nodes":
        """The nodes that occur in any of the columns."""
        job = spill.current()
        ids = on_disk.sorted_distinct(job, columns) if job else distinct(*columns)[0].sort()
        if len(ids) and ids[0].as_py() == "":
            raise InputError(_NO_ID)
        return Nodes(len(ids), origin, ids)

    @staticmethod
    def of_rows(origin: str, rows: Rows) -> "Nodes":
        checks.require_within(count := rows.values.shape[0], checks.MAX_NODES, "rows")
        if rows.ids is not None:
            return Nodes.of(origin, rows.ids)
        for row, line in rows.blank_lines.items():
            if row < count:  # pandas writes a row of NaN as an empty one
                where = f"data row {row + 1} (line {line}, not counting comments)"
                raise InputError(f"{where} is empty, and without ids it may be a node. Fill or remove it.")
        return Nodes(count, origin)

    def with_ends(self, origin: str, ends: Cells) -> "Nodes":
        """These nodes, which have labels, and those that have edges."""
        if not len(self) and not len(ends):
            raise InputError("it has no edges, and no other file says which nodes there are.")
        if not len(self):
            return Nodes.of(origin, ends)
        # Names beside integers are a stray header, which `find` will report.
        if self.given_ids is None or (pa.types.is_integer(self.ids.type) and ends.type != self.ids.type):
            return self
        nodes = Nodes.of(f"{self.origin} and {origin}", self.ids, ends)
        if len(ends) and len(nodes) == len(self) + len(ends):
            raise InputError(f"none of its nodes, such as {ends[0].as_py()!r}, is among {self}.")
        return nodes

    @cached_property
    def ids(self) -> pa.Array:
        return pa.arange(0, self.count) if self.given_ids is None else self.given_ids

    @cached_property
    def are_positions(self) -> bool:
        """Whether the ids are 0..N-1."""
        return self.given_ids is None or (self.name(0), self.name(self.count - 1)) == (0, self.count - 1)

    def name(self, node: int | np.integer) -> int | str:
        return int(node) if self.given_ids is None else self.given_ids[int(node)].as_py()

    def find(self, keys: Cells) -> np.ndarray:
        """The node of each id."""
        if self.are_positions and pa.types.is_integer(keys.type):
            nodes = to_numpy(keys)
            if not len(nodes) or (nodes.min() >= 0 and nodes.max() < self.count):
                return nodes
        job = spill.current()
        nodes = on_disk.places_among(job, keys, self.ids) if job else _places_among(keys, self.ids)
        if nodes.min(initial=0) < 0:
            strays = keys.filter(to_arrow(nodes < 0))
            strays = pc.unique(strays if strays.type == self.ids.type else strays.cast(pa.string()))
            first, others = strays[0].as_py(), f", nor are {len(strays) - 1} more" * (len(strays) > 1)
            raise InputError(
                _NO_ID if first == "" else f"the {self.kind} {first!r} is not among {self}{others}."
            )
        return nodes

    def join(self, rows: Rows, *, complete: bool = False) -> np.ndarray:
        """The node of each row. There is at most one row per node (`complete`: exactly one)."""
        count = rows.values.shape[0]
        if rows.ids is None:
            # Where rows count by position, a blank one is a node without a value.
            blanks = [row for row in rows.blank_lines if row < self.count and count < self.count]
            if count + len(blanks) * (not complete) != self.count or not self.are_positions:
                raise InputError(f"it has no ids, and its {count} rows do not fit {self}.")
            return np.delete(np.arange(self.count), blanks)
        if len(rows.ids) != count:
            raise InputError(f"it has {len(rows.ids)} ids for {count} rows.")
        nodes = self.find(rows.ids)
        counts = np.bincount(nodes, minlength=self.count)
        if counts.max() > 1:
            raise InputError(f"the id {self.name(counts.argmax())!r} occurs {counts.max()} times.")
        if complete and count < self.count:
            absent = self.name(counts.argmin())
            raise InputError(f"it has no row for {self.count - count} of {self}, such as {absent!r}.")
        return nodes

    def arrange(self, rows: Rows) -> tuple[Any, np.ndarray]:
        """Finite values with node i in row i, and the node of each row as it came."""
        order = self.join(rows, complete=True)
        values = rows.values.tocsr() if hasattr(rows.values, "tocsr") else checks.as_tensor(rows.values, "it")
        if getattr(values.dtype, "is_floating_point", False) and not np.isfinite(
            checks.largest_magnitude(values)
        ):
            node = self.name(order[checks.first_true(~values.isfinite())])
            raise InputError(f"the row of {self.kind} {node!r} has an empty cell, NaN or infinity.")
        return values if (np.diff(order) > 0).all() else values[np.argsort(order)], order.copy()

    def spread(self, rows: Rows, missing: object) -> np.ndarray:
        """The values of all nodes, with `missing` for those that the file leaves out."""
        values = spill.empty((self.count, *rows.values.shape[1:]), rows.values.dtype)
        values[...] = missing
        values[self.join(rows)] = rows.values
        return values


def _places_among(keys: Cells, ids: Cells) -> np.ndarray:
    """The place of each key, or -1."""
    if ids.type != keys.type:
        ids, keys = ids.cast(pa.string()), keys.cast(pa.string())
    found = pc.index_in(comparable(keys), comparable(ids))
    return to_numpy(found.fill_null(to_arrow(np.array([-1], np.int32))[0]))
