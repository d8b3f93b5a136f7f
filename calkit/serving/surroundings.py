"""The part of a graph within some hops of a new node, as a graph of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from calkit.graph import Graph
from calkit.nn.context import Context
from calkit.ops.csr import Csr
from calkit.serving.arrivals import Arrivals

Tables = Mapping[str, Tensor]
_USUAL_ROWS = 1000


def degree_tables(graph: Graph) -> dict[str, Tensor]:
    """`loop` is what a new node's self loop weighs: 1, unless the graph has nodes without one."""
    matrix = graph.adjacency
    loops = (matrix.indices == matrix.rows_of_entries()).sum()
    return {"in_degree": graph.in_degree, "out_degree": graph.out_degree, "loop": loops // graph.num_nodes}


def graph_tables(graph: Graph, with_features: bool) -> dict[str, Tensor]:
    tables = _sparse_tables("edges", graph.adjacency) | degree_tables(graph)
    if with_features and isinstance(graph.features, Csr):
        return tables | _sparse_tables("features", graph.features)
    return tables | (
        {"features": graph.features} if with_features and isinstance(graph.features, Tensor) else {}
    )


def _sparse_tables(name: str, matrix: Csr) -> dict[str, Tensor]:
    is_plain = matrix.values is None and matrix.row_scale is None and matrix.column_scale is None
    tables = {f"{name}.offsets": matrix.offsets, f"{name}.indices": matrix.indices}
    return tables if is_plain else tables | {f"{name}.values": matrix.entry_values()}


def _entries(tables: Tables, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lengths of a sparse table's rows, and their columns and values."""
    offsets = tables[f"{name}.offsets"].numpy()
    lengths = offsets[rows + 1] - offsets[rows]
    places = np.repeat(offsets[rows + 1] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
    stored = tables.get(f"{name}.values")
    values = np.ones(len(places), np.float32) if stored is None else stored.numpy()[places]
    return lengths, tables[f"{name}.indices"].numpy()[places], values


@dataclass(frozen=True)
class Surroundings:
    """`graph` has the whole graph's `nodes` in their order, and then the new node.

    The farthest nodes have no edges into them, but every node has its true degrees.
    """

    graph: Graph
    nodes: Tensor
    neighbours: Tensor  # the new node's, by their numbers in the whole graph

    @classmethod
    def of(cls, tables: Tables, arrivals: Arrivals, row: int, hops: int) -> Self:
        edges = slice(*np.searchsorted(arrivals.owners.numpy(), [row, row + 1]))
        neighbours = arrivals.neighbours[edges]
        weights = torch.ones_like(neighbours) if arrivals.weights is None else arrivals.weights[edges]
        inner, reached = neighbours.numpy()[:0], neighbours.numpy()
        for _ in range(hops - 1):
            inner, reached = reached, np.union1d(reached, _entries(tables, "edges", reached)[1])
        nodes, near = torch.from_numpy(reached), np.searchsorted(reached, neighbours.numpy())
        adjacency = _adjacency(tables, reached, inner, near, weights.numpy())
        graph = Graph._of(adjacency, _features(tables, nodes, arrivals.features, row))
        for name in ("in_degree", "out_degree"):
            degrees = torch.cat([tables[name][nodes], (weights.sum() + tables["loop"])[None]])
            vars(graph)[name] = degrees.index_add_(0, torch.from_numpy(near), weights.to(degrees.dtype))
        return cls(graph, nodes, neighbours)

    def rows(self, table: Tensor, new: Tensor) -> Tensor:
        """A table of the whole graph's nodes, cut to these, with the row `new` at its end."""
        return torch.cat([table.index_select(0, self.nodes), new.to(table.dtype)[None]])


def _adjacency(
    tables: Tables, nodes: np.ndarray, inner: np.ndarray, near: np.ndarray, weights: np.ndarray
) -> Csr:
    """The edges into the `inner` nodes, those between the new node and the places `near`, and self loops."""
    lengths, sources, values = _entries(tables, "edges", inner)
    places, new = np.searchsorted(nodes, inner), np.full_like(near, len(nodes))
    loops = np.delete(np.arange(len(nodes) + 1), places) if tables["loop"] else near[:0]
    targets = np.concatenate([np.repeat(places, lengths), near, new, loops])
    sources = np.concatenate([np.searchsorted(nodes, sources), new, near, loops])
    values = np.concatenate([values, weights, weights, np.ones(len(loops))])
    order, count = np.argsort(targets * (len(nodes) + 1) + sources, kind="stable"), len(nodes) + 1
    offsets = np.searchsorted(targets[order], np.arange(count + 1))
    is_weighted = "edges.values" in tables or weights.dtype.kind == "f"
    return Csr(offsets, sources[order], count, values[order] if is_weighted else None)


def _features(tables: Tables, nodes: Tensor, new: Tensor | Csr | None, row: int) -> Tensor | Csr | None:
    if not isinstance(new, Csr):
        return None if new is None else torch.cat([tables["features"][nodes], new[row : row + 1]])
    lengths, columns, values = _entries(tables, "features", nodes.numpy())
    own = new.select(torch.tensor([row]))
    offsets = np.concatenate([[0], lengths, [own.nnz]]).cumsum()
    return Csr(offsets, np.append(columns, own.indices), new.shape[1], np.append(values, own.entry_values()))


class LocalContext(Context):
    """A module's context around a new node, in which `of_whole_graph` reads what `prepare` kept."""

    def __init__(self, around: Surroundings, logits: Tensor, tables: Tables, kept: Tables) -> None:
        nodes, train, known = around.nodes, tables.get("is_train"), tables.get("known")
        train = None if train is None else train[nodes].nonzero()[:, 0]
        super().__init__(
            around.graph, logits, train, None if known is None else pad(known[nodes], (0, 1), value=-1)
        )
        self._around, self._prepared = around, kept

    def of_whole_graph(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        values = self._prepared[name]
        if not values.ndim:
            return values
        theirs = values[self._around.neighbours]
        # Without neighbours, the first rows stand for a usual node.
        return self._around.rows(values, (theirs if len(theirs) else values[:_USUAL_ROWS]).mean(0))
