"""Graphs from PyG, DGL, SciPy and NetworkX. `options` are those of `Graph`: undirected and self_loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from calkit.errors import InputError
from calkit.graph.graph import Graph


def graph_from_pyg(data: Any, **options: bool) -> Graph:
    """From the `edge_index` (or `adj_t`), `x` and `num_nodes` of a `Data` or `Batch`."""
    if not is_pyg_data(data):
        raise InputError(
            f"Expected a PyG Data, but got a {type(data).__name__}. HeteroData has to_homogeneous()."
        )
    return Graph(edge_index_of(pyg_edges(data)), data.num_nodes, data.x, **options)


def is_pyg_data(value: Any) -> bool:
    return hasattr(type(value), "is_node_attr")


def pyg_edges(data: Any) -> Any:
    return getattr(data, "adj_t", None) if data.edge_index is None else data.edge_index


def edge_index_of(edges: Any) -> Any:
    """What PyG's layers accept as edges, as [2, E]. Its sparse matrices have a row per target."""
    if edges is None:
        return torch.empty(2, 0, dtype=torch.long)
    if hasattr(edges, "to_torch_sparse_coo_tensor"):
        edges = edges.to_torch_sparse_coo_tensor()
    if isinstance(edges, torch.Tensor) and edges.layout != torch.strided:
        return edges.to_sparse_coo().coalesce().indices().flip(0)
    return edges.as_tensor() if hasattr(edges, "as_tensor") else edges


def graph_from_dgl(graph: Any, features: Any = None, **options: bool) -> Graph:
    """`features` is an array or a key of `ndata`; by default "feat", if the graph has it."""
    _require(graph, "ndata", "a dgl.DGLGraph")
    if not graph.is_homogeneous:
        raise InputError("The graph has several types of nodes or edges. Use dgl.to_homogeneous(graph).")
    if isinstance(features, str) and features not in graph.ndata:
        raise InputError(f"The graph's ndata has no {features!r}, only {list(graph.ndata)}.")
    if features is None or isinstance(features, str):
        features = graph.ndata.get(features or "feat")
    return Graph(torch.stack(graph.edges()), graph.num_nodes(), features, **options)


def graph_from_scipy(matrix: Any, features: Any = None, **options: bool) -> Graph:
    """A nonzero `matrix[j, i]` is the edge j -> i. Weights are not read."""
    _require(matrix, "tocoo", "a SciPy sparse matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"An adjacency matrix must be square, but its shape is {list(matrix.shape)}.")
    return Graph(np.stack(matrix.nonzero()), matrix.shape[0], features, **options)


def graph_from_networkx(
    graph: Any, features: Any = None, *, nodelist: Sequence[Any] | None = None, **options: bool
) -> Graph:
    """Row i is `nodelist[i]`: by default the node i if the nodes are 0..N-1, else the i-th of `graph.nodes`.

    `features` is an array in that order, or the name of a node attribute.
    """
    _require(graph, "nbunch_iter", "a networkx.Graph")
    if nodelist is None:
        nodelist = range(len(graph)) if all(node in graph for node in range(len(graph))) else list(graph)
    rows = {node: row for row, node in enumerate(nodelist)}
    if len(nodelist) != len(graph) or rows.keys() != set(graph):
        raise InputError(f"nodelist must list each of the graph's {len(graph)} nodes once.")
    if isinstance(features, str):
        if bare := [node for node in rows if features not in graph.nodes[node]]:
            raise InputError(f"The node {bare[0]!r} has no attribute {features!r}.")
        features = [np.ravel(graph.nodes[node][features]) for node in rows]
    ends = np.fromiter((rows[end] for edge in graph.edges() for end in edge), np.int64)
    options["undirected"] = options.get("undirected", False) or not graph.is_directed()
    return Graph(ends.reshape(-1, 2).T, len(graph), features, **options)


def _require(value: Any, attribute: str, expected: str) -> None:
    """Duck typing, so that none of these libraries is imported."""
    if not hasattr(type(value), attribute):
        raise InputError(f"Expected {expected}, but got a {type(value).__name__}.")
