"""The graphs of PyG, DGL, SciPy and NetworkX as plain arrays: edges, the number of nodes, and features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from calkit.errors import InputError

Arrays = tuple[Any, int, Any]


def from_pyg(data: Any) -> Arrays:
    if not is_pyg_data(data):
        raise InputError(
            f"Expected a PyG Data, but got a {type(data).__name__}. HeteroData has to_homogeneous()."
        )
    return edge_index_of(pyg_edges(data)), data.num_nodes, data.x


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


def from_dgl(graph: Any, features: Any) -> Arrays:
    _require(graph, "ndata", "a dgl.DGLGraph")
    if not graph.is_homogeneous:
        raise InputError("The graph has several types of nodes or edges. Use dgl.to_homogeneous(graph).")
    if isinstance(features, str) and features not in graph.ndata:
        raise InputError(f"The graph's ndata has no {features!r}, only {list(graph.ndata)}.")
    if features is None or isinstance(features, str):
        features = graph.ndata.get(features or "feat")
    return torch.stack(graph.edges()), graph.num_nodes(), features


def from_scipy(matrix: Any, features: Any) -> Arrays:
    _require(matrix, "tocoo", "a SciPy sparse matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"An adjacency matrix must be square, but its shape is {list(matrix.shape)}.")
    return np.stack(matrix.nonzero()), matrix.shape[0], features


def from_networkx(graph: Any, features: Any, nodelist: Sequence[Any] | None) -> Arrays:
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
    return ends.reshape(-1, 2).T, len(graph), features


def _require(value: Any, attribute: str, expected: str) -> None:
    """Duck typing, so that none of these libraries is imported."""
    if not hasattr(type(value), attribute):
        raise InputError(f"Expected {expected}, but got a {type(value).__name__}.")
