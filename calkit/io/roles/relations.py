"""The tables of a typed graph: which relation an edge belongs to, and which type a node has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from calkit.errors import InputError, listing
from calkit.graph.types import MAX_RELATIONS, Relation
from calkit.io import names
from calkit.io.formats.cells import Cells, distinct, to_arrow
from calkit.io.formats.table import Array, Column, Table
from calkit.io.join import Nodes
from calkit.io.roles.columns import only, rows_of, value_column
from calkit.io.roles.edges import EdgeList
from calkit.utils import checks

UNTYPED, UNNAMED = "node", "to"  # the type of nodes that have none, and likewise a relation's name
Coded = tuple[list[str], Any]  # some words, and each row's place among them or one place for all


@dataclass
class TypeTable:
    """The type of each node, where no two nodes of any types share an id."""

    nodes: Nodes
    types: Coded

    def at(self, ids: Cells) -> Coded:
        return self.types[0], self.types[1][self.nodes.find(ids)]


def as_type_table(table: Table) -> tuple[TypeTable, str]:
    column = value_column(table, "types")
    words, places = coded(column)
    rows = rows_of(table, column, places)
    nodes = Nodes.of_rows(str(table.file.path), rows)
    return TypeTable(nodes, (words, nodes.spread(rows, 0))), f"{rows.summary}; types {listing(words)}"


def rows_of_type(table: Table | Array, node_type: str | None) -> Table | Array:
    """Of a table of all nodes, with a column that has their types, the rows of the scored ones."""
    if node_type is None or isinstance(table, Array):
        return table
    for column in table.called(names.NODE_TYPE):
        is_scored = pc.equal(
            pc.utf8_lower(pc.utf8_trim_whitespace(column.text)), to_arrow([node_type.lower()])[0]
        )
        if pc.any(is_scored).as_py() and column not in table.chosen:
            kept = [
                replace(other, cells=other.cells.filter(is_scored))
                for other in table.columns
                if other is not column
            ]
            return Table(kept, table.file)
    return table


def is_typed(edges: EdgeList) -> bool:
    file = edges.file
    return bool(file.source_type or file.target_type or file.relation or any(_type_columns(edges, False)))


def _type_columns(edges: EdgeList, has_node_type: bool) -> list[Column | None]:
    """For the source's type, the relation and the target's type. A column `type` may hold anything."""
    file, table = edges.file, edges.table
    relation = names.RELATION + "|type" * has_node_type
    settings = zip(
        (file.source_type, file.relation, file.target_type),
        (names.SOURCE_TYPE, relation, names.TARGET_TYPE),
        ("source_type", "relation", "target_type"),
        strict=True,
    )
    found: list[Column | None] = []
    for named, pattern, key in settings:
        columns = [] if table is None else table.by_name.get(named, []) if named else table.called(pattern)
        columns = [column for column in columns if column not in edges.ends]
        found.append(only(columns, key.replace("_", " "), f"{key}=COLUMN") if columns else None)
    return found


def by_relation(
    edges: EdgeList, node_type: str | None, table: TypeTable | None
) -> Iterator[tuple[Relation, EdgeList]]:
    columns, file = _type_columns(edges, node_type is not None), edges.file
    edges.used += filter(None, columns)
    source, name, target = (column and coded(column) for column in columns)
    parts = [
        source or _type_of(edges, 0, file.source_type, node_type, table),
        name or ([file.relation or UNNAMED], 0),
        target or _type_of(edges, 1, file.target_type, node_type, table),
    ]
    sizes = [max(len(words), 1) for words, _ in parts]
    checks.require_within(max(sizes), MAX_RELATIONS, "types or relations")
    codes = np.ravel(np.ravel_multi_index([places for _, places in parts], sizes))
    order = codes.argsort(kind="stable")
    found, starts = np.unique(codes[order], return_index=True)
    checks.require_within(len(found), MAX_RELATIONS, "relations")
    for code, rows in zip(found, np.split(order, starts[1:]), strict=False):
        first, second, third = (
            words[place] for (words, _), place in zip(parts, np.unravel_index(code, sizes), strict=True)
        )
        yield (first, second, third), edges if len(found) == 1 else edges.at(rows)


def coded(column: Column) -> Coded:
    words, places = distinct(column.text)
    if "" in (found := [word.strip() for word in words.to_pylist()]):
        raise InputError(f"{column!r} has an empty cell where a type is needed.")
    return found, places


def _type_of(
    edges: EdgeList, end: int, named: str | None, node_type: str | None, table: TypeTable | None
) -> Coded:
    """The type that is named for the file, or listed for each id, or that the column is called."""
    if named is None and table is not None:
        return table.at(edges.ends[end].keys)
    if named is not None or node_type is None:
        return [named or UNTYPED], 0
    called = [re.sub(r"(?i).*_ID\((.*)\)$|[ _.]id$", r"\1", column.name or "") for column in edges.ends]
    if (
        node_type not in called
        or not called[end]
        or names.is_called(called[end], f"{names.SOURCE}|{names.TARGET}")
    ):
        raise InputError(
            "it does not say which types of nodes its edges join. Add columns source_type and target_type, "
            "or FILE::source_type=TYPE,target_type=TYPE, or pass each id's type as --types."
        )
    return [called[end]], 0


def with_names(parts: Sequence[tuple[Relation, EdgeList]]) -> dict[Relation, list[EdgeList]]:
    """Where several files join the same two types, a relation without a name gets that of its file."""
    files = Counter(key for key, _ in {(key, id(edges.file)) for key, edges in parts})
    found: dict[Relation, list[EdgeList]] = {}
    for key, edges in parts:
        is_shared = key[1] == UNNAMED and edges.file.relation is None and files[key] > 1
        found.setdefault((key[0], edges.file.path.stem, key[2]) if is_shared else key, []).append(edges)
    return found


def scored_type(relations: Sequence[Relation], node_type: str | None) -> str:
    types = sorted({name for key in relations for name in key[::2]})
    for name in types:
        if len(alike := [other for other in types if names.fold(other) == names.fold(name)]) > 1:
            raise InputError(
                f"The edges have the types {listing(alike)}. If those are one, write them alike."
            )
    if node_type is None and len(types) == 1:
        return types[0]
    if node_type not in types:
        lacking = "Say" if node_type is None else f"None is {node_type!r}. Say"
        raise InputError(
            f"The edges join nodes of the types {listing(types)}. {lacking} with --node-type which one the "
            "scores and labels are for."
        )
    return node_type


def ids_of(relations: dict[Relation, list[EdgeList]], node_type: str) -> list[Cells]:
    """The ends that are of this type."""
    return [
        end.keys
        for key, parts in relations.items()
        for edges in parts
        for name, end in zip(key[::2], edges.ends, strict=True)
        if name == node_type
    ]


def joined_weights(parts: list[EdgeList]) -> np.ndarray | None:
    weights = [edges.weights for edges in parts if edges.weights is not None]
    if 0 < len(weights) < len(parts):
        files = listing([str(edges.file.path) for edges in parts])
        raise InputError(f"{files} hold one relation, but only some of them have weights.")
    return np.concatenate(weights) if weights else None
