"""The nodes of a job: their ids, and joining other files to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calkit.errors import InputError
from calkit.io.arrow import Cells, distinct, to_arrow, to_numpy

_NO_ID = "a row has an empty cell where a node's id is needed."


@dataclass
class Nodes:
    """Node i is the one with the i-th smallest id, so the order of a file's rows changes no result."""

    count: int
    origin: str  # the file that says which nodes exist
    given_ids: pa.Array | None = None

    def __len__(self) -> int:
        return self.count

    @staticmethod
    def of(origin: str, *columns: Cells) -> "Nodes":
        """The nodes that occur in any of the columns."""
        ids, _ = distinct(*columns)
        ids = ids.take(pc.array_sort_indices(ids))
        if len(ids) and ids[0].as_py() == "":
            raise InputError(_NO_ID)
        return Nodes(len(ids), origin, ids)

    @cached_property
    def ids(self) -> pa.Array:
        return to_arrow(np.arange(self.count)) if self.given_ids is None else self.given_ids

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
        ids = self.ids
        if ids.type != keys.type:
            ids, keys = ids.cast(pa.string()), keys.cast(pa.string())
        found = pc.index_in(_comparable(keys), _comparable(ids))
        if found.null_count:
            raise self._strangers(pc.unique(keys.filter(found.is_null())))
        return to_numpy(found)

    def join(self, keys: Cells | None, rows: int, *, complete: bool = False) -> np.ndarray:
        """The node of each row of a table that has at most one row per node (`complete`: exactly one)."""
        if keys is None:
            return self._by_position(rows)
        nodes = self.find(keys)
        counts = np.bincount(nodes, minlength=self.count)
        if counts.max() > 1:
            raise InputError(f"the id {self.name(counts.argmax())!r} occurs {counts.max()} times.")
        if complete and rows < self.count:
            raise InputError(
                f"it has no row for {self.count - rows} of the {self.count} nodes in {self.origin}, "
                f"such as {self.name(counts.argmin())!r}."
            )
        return nodes

    def _by_position(self, rows: int) -> np.ndarray:
        if rows != self.count:
            raise InputError(
                f"it has {rows} rows and no ids, but there are {self.count} nodes in {self.origin}."
            )
        if not self.are_positions:
            raise InputError(
                f"it has no ids, so its rows are the nodes 0 to {rows - 1}, but {self.origin} has ids "
                f"such as {self.name(rows - 1)!r}. Add a column called id."
            )
        return np.arange(rows)

    def _strangers(self, strangers: pa.Array) -> InputError:
        first = strangers[0].as_py()
        if first == "":
            return InputError(_NO_ID)
        others = f" (nor are {len(strangers) - 1} more of its ids)" if len(strangers) > 1 else ""
        hint = f" Those have ids such as {self.name(0)!r}."
        if self.given_ids is None:
            hint = f" That file has no ids, so its rows are the nodes 0 to {self.count - 1}."
        return InputError(
            f"the node {first!r} is not among the {self.count} nodes in {self.origin}{others}.{hint}"
        )


def _comparable(ids: Cells) -> Cells:
    """Unicode has two ways to write é, and systems differ in which they save."""
    is_plain = not pa.types.is_string(ids.type) or pc.all(pc.string_is_ascii(ids)).as_py()
    return ids if is_plain else pc.utf8_normalize(ids, "NFD")
