"""The file whose rows are pairs of nodes, and joining the rows of other files to them."""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from calkit.errors import InputError
from calkit.io import names
from calkit.io.formats.cells import Cells, to_arrow
from calkit.io.formats.table import Array, Column, Table
from calkit.io.join import Nodes
from calkit.io.roles.columns import Rows, named_ids
from calkit.io.roles.edges import as_edges
from calkit.io.spec import FileSpec


@dataclass
class PairList:
    """`rows` are the job's rows, with the file's ids or else its line order. `ends` are in their order."""

    file: FileSpec
    rows: Nodes
    ends: list[Cells]
    titles: list[str]  # of the ends' columns
    order: np.ndarray  # the row in each line of the file
    summary: str

    @staticmethod
    def of(content: Table | Array, file: FileSpec) -> "PairList":
        if isinstance(content, Table) and not len(content):
            raise InputError("it has no pairs.")
        found = as_edges(content, file, weighted=False, typed=False)
        ids = None if found.table is None else named_ids(_without(found.table, found.ends))
        ids = ids if ids and (file.id or ids.could_be_ids) else None
        lines = Rows(np.arange(len(found)), ids.keys if ids else None)
        rows = replace(Nodes.of_rows(str(file.path), lines), kind="pair")
        order = rows.join(lines, complete=True)
        ends = [end.keys.take(to_arrow(order.argsort())) for end in found.ends]
        return PairList(file, rows, ends, [str(end) for end in found.ends], order, str(found))

    @cached_property
    def nodes(self) -> Nodes:
        """Those that occur in a pair."""
        return Nodes.of(str(self.file.path), *self.ends)

    def numbered(self, nodes: Nodes) -> np.ndarray:
        return np.stack([nodes.find(end) for end in self.ends]).astype(np.int64)

    def keyed(self, table: Table | Array) -> Table | Array:
        """A table that names each row's two ends gets the rows' ids in their place."""
        if isinstance(table, Array) or len(ends := self._ends_in(table)) != 2:
            return table
        rest = _without(table, ends)
        if (own := named_ids(rest)) and self.rows.given_ids is not None:
            return rest
        rest = _without(rest, [own] if own else [])
        title = " and ".join(map(str, ends))
        ids = Column(title, self.rows.ids.take(to_arrow(self._rows_of([end.keys for end in ends]))))
        return replace(rest, columns=[*rest.columns, ids], file=msgspec.structs.replace(rest.file, id=title))

    def _ends_in(self, table: Table) -> list[Column]:
        if table.has_header or table.file.path == self.file.path:
            alike = [column for title in self.titles for column in table.by_name.get(title, ())]
            return alike if len(alike) == 2 else _usual_ends(table)
        return []

    def _rows_of(self, ends: list[Cells]) -> np.ndarray:
        count, (first, second) = len(self.nodes), self.numbered(self.nodes)
        own = first * count + second
        wanted = self.nodes.find(ends[0]).astype(np.int64) * count + self.nodes.find(ends[1])
        if np.array_equal(wanted, own[self.order]):
            return self.order
        keys, rows, counts = np.unique(own, return_index=True, return_counts=True)
        places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        for is_wrong, fault in (keys[places] != wanted, "is not"), (counts[places] > 1, "is several times"):
            if is_wrong.any():
                pair = tuple(end[int(is_wrong.argmax())].as_py() for end in ends)
                raise InputError(f"the pair {pair} {fault} in {self.file.path}, so its row cannot be told.")
        return rows[places]


def _usual_ends(table: Table) -> list[Column]:
    sources, targets = table.called(names.SOURCE), table.called(names.TARGET)
    return sources + targets if sources and targets else []


def _without(table: Table, ends: list[Column]) -> Table:
    """The user's choice of columns loses those too."""
    gone = set(map(str, ends))
    use, skip = ([name for name in each if name not in gone] for each in (table.file.use, table.file.skip))
    file = msgspec.structs.replace(table.file, use=use, skip=skip)
    return replace(table, columns=[column for column in table.columns if column not in ends], file=file)
