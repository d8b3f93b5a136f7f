"""The types of a graph's nodes and edges."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from calkit.errors import InputError, listing, suggest
from calkit.graph.edges import as_count, as_ends
from calkit.graph.features import as_features
from calkit.graph.weights import as_edge_weights, in_units, summed, usual_weight
from calkit.ops.csr import Csr
from calkit.utils.caching import Caching
from calkit.utils.checks import MAX_NODES, require_within

MAX_RELATIONS = 1000
Relation = tuple[str, str, str]  # the source's type, a name, and the target's type


@dataclass(frozen=True, eq=False)
class Types(Caching):
    """`scored` is the type that logits and labels cover. It is the first of `counts`.

    A matrix of `relations` has a row for each node of the target's type, and a column for each source.
    """

    scored: str
    counts: dict[str, int]
    relations: dict[Relation, Csr]
    given_features: Mapping[str, Any]

    def features(self, node_type: str) -> Tensor | Csr | None:
        """Those of a type that is not the scored one. They are checked when they are first asked for."""
        given, device = self.given_features.get(node_type), next(iter(self.relations.values())).device
        features = self.cached(lambda _: as_features(given), key=("features", node_type))
        return None if features is None else features.to(device)

    def nodes(self, node_type: str) -> slice:
        """Where that type's nodes are in the merged graph."""
        start = sum(list(self.counts.values())[: list(self.counts).index(node_type)])
        return slice(start, start + self.counts[node_type])

    @cached_property
    def paths(self) -> tuple[Relation, ...]:
        """The relations of the scored nodes, largest first, without those that only reverse another."""
        kept: list[Relation] = []
        for key in sorted(self.relations, key=lambda key: (key[1].startswith("rev_"), key)):
            reverses = (other for other in kept if (other[0], other[2]) == (key[2], key[0]))
            if self.scored in key[::2] and not any(self._is_reverse(key, other) for other in reverses):
                kept.append(key)
        return tuple(sorted(kept, key=lambda key: -self.relations[key].nnz))

    def _is_reverse(self, first: Relation, second: Relation) -> bool:
        one, other = self.relations[first], self.relations[second].T
        same_edges = one.offsets.equal(other.offsets) and one.indices.equal(other.indices)
        return same_edges and one.entry_values().equal(other.entry_values())

    @property
    def weighted(self) -> bool:
        return any(matrix.values is not None for matrix in self.relations.values())

    def without_weights(self) -> Self:
        plain = {key: Csr(m.offsets, m.indices, m.shape[1]) for key, m in self.relations.items()}
        return replace(self, relations=plain)

    def to(self, device: torch.device) -> Self:
        moved = {key: matrix.to(device) for key, matrix in self.relations.items()}
        return self if moved == self.relations else replace(self, relations=moved)

    def adjacency(self, scored_only: bool, self_loops: bool = True) -> Csr:
        """All relations in one matrix, where an edge between two types goes both ways.

        Two nodes that several relations join get the largest weight, so a reversed relation adds nothing.
        """
        from scipy.sparse import coo_array, eye_array

        nodes = self.counts[self.scored] if scored_only else sum(self.counts.values())
        whole = eye_array(nodes, dtype=np.float32, format="csr") * self_loops
        for (source, _, target), matrix in self.relations.items():
            if not scored_only or source == target == self.scored:
                part = matrix.to_scipy().tocoo()
                places = part.row + self.nodes(target).start, part.col + self.nodes(source).start
                part = coo_array((part.data, places), whole.shape).tocsr()
                whole = whole.maximum(part if source == target else part + part.T)
        whole.eliminate_zeros()
        return in_units(whole, 1.0).to(matrix.device)

    def arrays(self) -> list[Tensor]:
        """For a hash. Nodes without edges do not count, since a model's arguments may not show them."""
        names = torch.tensor(list(repr((self.scored, list(self.relations))).encode()))
        entries = [(m.rows_of_entries(), m.indices, m.values) for m in self.relations.values()]
        return [names, *(array for arrays in entries for array in arrays if array is not None)]


def typed(
    edges: Mapping[Relation, Any],
    scored: str,
    counts: Mapping[str, Any],
    features: Mapping[str, Any],
    weights: Mapping[Relation, Any],
    undirected: bool,
) -> Types:
    """Checks the arguments of `Graph.from_relations`."""
    _require_relations(edges, scored, weights)
    ends = {key: as_ends(edges[key], f"edge_index of {key}") for key in sorted(edges)}
    found = _counts(ends, scored, counts, features)
    relations = {key: _matrix(key, ends[key], weights.get(key), found, undirected) for key in ends}
    return Types(
        scored, found, relations, {name: table for name, table in features.items() if name != scored}
    )


def _require_relations(edges: Any, scored: str, weights: Mapping[Relation, Any]) -> None:
    if not isinstance(edges, Mapping) or not edges:
        raise InputError("A typed graph needs a dict from (source type, name, target type) to edges.")
    require_within(len(edges), MAX_RELATIONS, "relations")
    for key in edges:
        if not (isinstance(key, tuple) and len(key) == 3 and all(isinstance(part, str) for part in key)):
            raise InputError(f"A relation is (source type, name, target type), all text, but one is {key!r}.")
    require_relations_of(weights, edges)
    require_type(scored, sorted({name for key in edges for name in key[::2]}))


def require_relations_of(weights: Mapping[Relation, Any], relations: Mapping[Relation, Any]) -> None:
    if strays := [key for key in weights if key not in relations]:
        raise InputError(f"There are edge weights for {strays[0]!r}, but no such relation.")


def require_type(node_type: Any, names: list[str]) -> None:
    if node_type is None:
        raise InputError(f"Say which type of node the logits are for: node_type= one of {listing(names)}.")
    if node_type not in names:
        raise InputError(
            f"The graph has no edges at nodes of the type {node_type!r}.{suggest(str(node_type), names)} "
            f"Its types are {listing(names)}."
        )


def _counts(
    ends: dict[Relation, Tensor], scored: str, given: Mapping[str, Any], features: Mapping[str, Any]
) -> dict[str, int]:
    """A type has as many nodes as is said, or as it has rows of features, or as its edges need."""
    counts = dict.fromkeys([scored, *sorted({name for key in ends for name in key[::2]})], 0)
    rows = {name: _rows(table) for name, table in features.items() if table is not None}
    stated = rows | {name: as_count(count, 0) for name, count in given.items() if count is not None}
    for key, edges in ends.items():
        for name, nodes in zip(key[::2], edges, strict=True):
            low, high = (int(end) for end in torch.aminmax(nodes)) if len(nodes) else (0, -1)
            counts[name] = stated.get(name, max(counts[name], high + 1))
            if low < 0 or high >= counts[name]:
                raise InputError(
                    f"edge_index of {key} has the {name} {low if low < 0 else high}, but there are "
                    f"{counts[name]} nodes of that type, numbered from 0."
                )
    for name in rows.keys() & counts:
        if rows[name] != counts[name]:
            raise InputError(f"The features of {name} have {rows[name]} rows, for {counts[name]} nodes.")
    if not counts[scored]:
        raise InputError(f"There are no nodes of the type {scored!r}. Pass num_nodes.")
    require_within(sum(counts.values()), MAX_NODES, "nodes")
    return counts


def _rows(table: Any) -> int:
    return table.shape[0] if hasattr(table, "shape") else len(table)


def _matrix(key: Relation, edges: Tensor, weights: Any, counts: dict[str, int], undirected: bool) -> Csr:
    """Each relation's weights have their own unit, since amounts and ratings cannot be compared."""
    given = np.ones(edges.shape[1]) if weights is None else as_edge_weights(weights, edges, f" of {key}")
    matrix, _ = summed(edges, given, (counts[key[2]], counts[key[0]]))
    if weights is None:
        matrix.data[:] = 1
    if undirected and key[0] == key[2]:
        matrix = matrix.maximum(matrix.T)
    # Either end gives a unit. The larger is the same for a relation and its reverse.
    unit = 1.0 if weights is None else max(usual_weight(matrix), usual_weight(matrix.T.tocsr()))
    return in_units(matrix, unit).to(edges.device)
