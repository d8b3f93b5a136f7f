"""The graphs of PyG, DGL, SciPy and NetworkX as plain arrays.

`weights` is None for those that the graph calls weights, False for none, an attribute's name, or an array.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from calkit.errors import InputError
from calkit.graph.types import Relation, require_relations_of, require_type
from calkit.graph.weights import NAMES, first_wrong, wrong_weight
from calkit.utils.checks import as_tensor


class Arrays(TypedDict):
    edge_index: Any
    num_nodes: int
    features: Any
    weights: Any


class TypedArrays(TypedDict):
    edges: dict[Relation, Any]
    num_nodes: dict[str, Any]
    features: dict[str, Any]
    weights: dict[Relation, Any]


def is_hetero_data(value: Any) -> bool:
    return hasattr(type(value), "to_homogeneous")


def labelled_nodes(data: Any, node_type: str | None) -> tuple[str | None, Any]:
    """The scored type, by default the one with `y`, and the part of `data` that has its labels and masks."""
    if not is_hetero_data(data):
        require_no_type(node_type)
        return None, data
    with_labels = list(data.collect("y", allow_empty=True))
    node_type = with_labels[0] if node_type is None and len(with_labels) == 1 else node_type
    require_type(node_type, data.node_types)
    return node_type, data[node_type]


def require_no_type(node_type: str | None) -> None:
    if node_type is not None:
        raise InputError(f"node_type={node_type!r} is for a HeteroData, but this graph has no types.")


def from_hetero_data(data: Any, weights: Any) -> TypedArrays:
    stores = dict(data.edge_items())
    choices = _by_relation(weights, {key: store.keys() for key, store in stores.items()})
    found = {key: pyg_weighted_edges(store, choices[key]) for key, store in stores.items()}
    # For a type without attributes, PyG would warn and guess.
    counts = {name: store.num_nodes for name, store in data.node_items() if store.can_infer_num_nodes}
    return TypedArrays(
        edges={key: edges for key, (edges, _) in found.items()},
        num_nodes=counts,
        features={name: store.x for name, store in data.node_items() if "x" in store},
        weights={key: values for key, (_, values) in found.items()},
    )


def _by_relation(weights: Any, attributes: Mapping[Relation, Collection[str]]) -> dict[Relation, Any]:
    """A named attribute serves the relations that have it, and a dict has a choice for each relation."""
    if isinstance(weights, Mapping):
        require_relations_of(weights, attributes)
        return {key: weights.get(key) for key in attributes}
    if isinstance(weights, str) and any(weights in names for names in attributes.values()):
        return {key: weights if weights in names else None for key, names in attributes.items()}
    if not (weights is None or weights is False or isinstance(weights, str)):
        raise InputError("For a typed graph, weights is an attribute's name or a dict by relation.")
    return dict.fromkeys(attributes, weights)


def from_pyg(data: Any, weights: Any) -> Arrays:
    if not is_pyg_data(data):
        raise InputError(f"Expected a PyG Data or HeteroData, but got a {type(data).__name__}.")
    edge_index, weights = pyg_weighted_edges(data, weights)
    return Arrays(edge_index=edge_index, num_nodes=data.num_nodes, features=data.x, weights=weights)


def pyg_weighted_edges(store: Any, weights: Any) -> tuple[Any, Any]:
    """The [2, E] edges of a `Data` or of one relation, and their weights or None."""
    edge_index, values = entries_of(pyg_edges(store))
    if weights is None and values is not None:
        return edge_index, values
    # A `weight` with another length belongs to the nodes.
    attributes = {
        name: value
        for name, value in store.to_dict().items()
        if name not in NAMES or name.startswith("edge_") or np.shape(value)[:1] == np.shape(edge_index)[1:]
    }
    return edge_index, chosen_weights(attributes, weights)


def chosen_weights(attributes: Mapping[str, Any], weights: Any) -> Any:
    if weights is None:
        return next((attributes[name] for name in NAMES if name in attributes), None)
    if isinstance(weights, str):
        if weights not in attributes:
            raise InputError(f"The edges have no attribute {weights!r} to take their weights from.")
        return attributes[weights]
    return None if weights is False else weights


def is_pyg_data(value: Any) -> bool:
    return hasattr(type(value), "is_node_attr")


def pyg_edges(data: Any) -> Any:
    return getattr(data, "adj_t", None) if getattr(data, "edge_index", None) is None else data.edge_index


def entries_of(edges: Any) -> tuple[Any, Any]:
    """What PyG's layers accept as edges, as [2, E] and any values. Sparse matrices have a row per target."""
    if edges is None:
        return torch.empty(2, 0, dtype=torch.long), None
    if hasattr(edges, "to_torch_sparse_coo_tensor"):
        edges = edges.to_torch_sparse_coo_tensor()
    if isinstance(edges, torch.Tensor) and edges.layout != torch.strided:
        entries = edges.detach().to_sparse_coo().coalesce()
        return entries.indices().flip(0), entries.values() if entries.values().ndim == 1 else None
    return edges.as_tensor() if hasattr(edges, "as_tensor") else edges, None


def from_dgl(graph: Any, features: Any, weights: Any) -> Arrays:
    _require(graph, "ndata", "a dgl.DGLGraph")
    features = _dgl_features(graph.ndata, features)
    edge_index, weights = torch.stack(graph.edges()), chosen_weights(graph.edata, weights)
    return Arrays(edge_index=edge_index, num_nodes=graph.num_nodes(), features=features, weights=weights)


def _dgl_features(attributes: Mapping[str, Any], features: Any) -> Any:
    if isinstance(features, str) and features not in attributes:
        raise InputError(f"The graph's ndata has no {features!r}, only {list(attributes)}.")
    return attributes.get(features or "feat") if features is None or isinstance(features, str) else features


def from_heterograph(graph: Any, node_type: Any, features: Any, weights: Any) -> TypedArrays:
    require_type(node_type, list(graph.ntypes))
    key = features if isinstance(features, str) else "feat"
    tables = {name: graph.nodes[name].data.get(key) for name in graph.ntypes}
    tables[node_type] = _dgl_features(graph.nodes[node_type].data, features)
    attributes = {relation: graph.edges[relation].data for relation in graph.canonical_etypes}
    choices = _by_relation(weights, attributes)
    return TypedArrays(
        edges={relation: torch.stack(graph.edges(etype=relation)) for relation in attributes},
        num_nodes={name: graph.num_nodes(name) for name in graph.ntypes},
        features=tables,
        weights={relation: chosen_weights(attributes[relation], choices[relation]) for relation in choices},
    )


def from_scipy(matrix: Any, features: Any, weighted: bool) -> Arrays:
    _require(matrix, "tocoo", "a SciPy sparse matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"An adjacency matrix must be square, but its shape is {list(matrix.shape)}.")
    edge_index, weights = scipy_entries(matrix)
    weights = weights if weighted else None
    return Arrays(edge_index=edge_index, num_nodes=matrix.shape[0], features=features, weights=weights)


def scipy_entries(matrix: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The places of the nonzero entries, and their values unless those only say that there is an edge."""
    entries = matrix.tocoo()
    kept = entries.data != 0
    values = entries.data[kept]
    is_plain = values.dtype == bool or (matrix.format != "coo" and (values == 1).all())
    return np.stack([entries.row[kept], entries.col[kept]]), None if is_plain else values


def from_networkx(graph: Any, features: Any, nodelist: Sequence[Any] | None, weights: Any) -> Arrays:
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
    weights = _networkx_weights(graph, weights)
    return Arrays(edge_index=ends.reshape(-1, 2).T, num_nodes=len(graph), features=features, weights=weights)


def _networkx_weights(graph: Any, weights: Any) -> Any:
    """As in NetworkX, an edge without the attribute weighs 1."""
    if weights is not None and not isinstance(weights, str):
        return chosen_weights({}, weights)
    used = {name: name for *_, attributes in graph.edges(data=True) for name in attributes}
    if (name := chosen_weights(used, weights)) is None:
        return None
    edges = list(graph.edges(data=name, default=1))
    values = as_tensor([weight for *_, weight in edges], f"The edges' {name!r}").double().numpy()
    if values.ndim == 1 and (wrong := first_wrong(values)) is not None:
        source, target, _ = edges[wrong]
        raise InputError(wrong_weight(f"The edge from {source!r} to {target!r}", values[wrong]))
    return values


def _require(value: Any, attribute: str, expected: str) -> None:
    """Duck typing, so that none of these libraries is imported."""
    if not hasattr(type(value), attribute):
        raise InputError(f"Expected {expected}, but got a {type(value).__name__}.")
