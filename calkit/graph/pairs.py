"""Rows that are pairs of a graph's nodes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from calkit.errors import InputError
from calkit.graph.graph import Graph
from calkit.graph.weights import usual_weight
from calkit.ops.csr import Csr
from calkit.utils.checks import as_pairs

_MOST_HIDDEN = 1 / 3  # of the edges


@dataclass(frozen=True, eq=False)
class Pairs:
    """Row i is the pair `ends[:, i]` of nodes in `graph`. Read features there, and edges from `edges`.

    The nodes of a typed graph are numbered as in `graph.merged()`.
    """

    graph: Graph
    ends: Tensor
    hidden: Tensor | None = None  # the rows whose edges are left out

    @classmethod
    def of(cls, graph: Graph | None, pairs: Any, rows: int, role: str = "logits") -> "Pairs | None":
        """Checks a user's `pairs`. Without a graph they say nothing of their rows."""
        ends = as_pairs(pairs, None if graph is None else graph.merged().num_nodes)
        if ends.shape[1] != rows:
            raise InputError(f"There are {ends.shape[1]} pairs, but the {role} have {rows} rows.")
        return None if graph is None else cls(graph, ends.to(graph.device))

    def hiding(self, rows: Tensor) -> "Pairs":
        """Without the edges of `rows`, which are the calibration pairs.

        New pairs will not find one another in the graph, so these must not either. Otherwise a sampled
        negative would also give itself away, by the edge of the positive that it was made from.
        """
        return replace(self, hidden=rows)

    @cached_property
    def edges(self) -> Csr:
        """Symmetric and without self loops, as `ops.pair_paths` takes them."""
        edges = self.graph.cached(undirected_edges)
        return edges if self.hidden is None else _without(edges, self.ends[:, self.hidden])

    @property
    def usual_weight(self) -> float:
        """As the graph's, but of `edges` alone."""
        return self.edges.cached(_usual_entry) * self.graph.usual_weight


def _usual_entry(edges: Csr) -> float:
    return 1.0 if edges.values is None else usual_weight(edges.to_scipy())


def undirected_edges(graph: Graph) -> Csr:
    """An edge that runs both ways has the larger of its weights."""
    adjacency = graph.merged().adjacency
    matrix = adjacency.to_scipy()
    matrix.data[matrix.indices == adjacency.rows_of_entries().cpu().numpy()] = 0
    return _as_csr(matrix.maximum(matrix.T), adjacency)


def _without(edges: Csr, pairs: Tensor) -> Csr:
    import scipy.sparse

    both, matrix = np.hstack([pairs.cpu().numpy(), pairs.flip(0).cpu().numpy()]), edges.to_scipy()
    gone = matrix.multiply(scipy.sparse.csr_array((np.ones(both.shape[1], bool), tuple(both)), edges.shape))
    # Pairs that make up much of the graph would leave one that is unlike the graph that new pairs see.
    return _as_csr(matrix - gone, edges) if 0 < gone.nnz <= _MOST_HIDDEN * edges.nnz else edges


def _as_csr(matrix: Any, like: Csr) -> Csr:
    values = None if like.values is None else matrix.data
    return Csr(matrix.indptr, matrix.indices, matrix.shape[1], values).to(like.device)
