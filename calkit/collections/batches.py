"""PyG mini-batches, cut from a `GraphSet` in a few array operations instead of graph by graph."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from calkit.collections.graphset import GraphSet
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.ops.csr import Csr
from calkit.utils.checks import as_nodes
from calkit.utils.pyg import require_pyg

if TYPE_CHECKING:
    from torch_geometric.data import Batch


def minibatches(
    graphs: GraphSet, items: Any = None, *, size: int = 64, shuffle: bool = False
) -> Iterator["Batch"]:
    """One pass over `items` (a mask or indices; all graphs by default), shuffled by torch's generator.

    A batch has PyG's `x`, `edge_index` (with self loops), `batch`, `ptr` and `y`, and as `normalized`
    its GCN-weighted adjacency for `calkit.ops.propagate`.
    """
    require_pyg("Batching graphs")
    if size < 1:
        raise InputError(f"size must be at least 1, but it is {size}.")
    items = torch.arange(len(graphs)) if items is None else as_nodes(items, len(graphs), "items").cpu()
    if shuffle:
        items = items[torch.randperm(len(items))]
    return (_batch(graphs, chosen) for chosen in items.to(graphs.offsets.device).split(size))


def node_features(graph: Graph) -> Tensor:
    """Dense features. A graph that has none gets each node's log degree."""
    if graph.features is None:
        return graph.in_degree.float().log1p()[:, None]
    return graph.features.to_dense() if isinstance(graph.features, Csr) else graph.features


def _batch(graphs: GraphSet, items: Tensor) -> "Batch":
    from torch_geometric.data import Batch

    nodes, offsets, normalized = graphs.cut(items)
    targets = torch.repeat_interleave(normalized.offsets.diff(), output_size=normalized.nnz)
    return Batch(
        x=graphs.graph.cached(node_features).index_select(0, nodes),
        edge_index=torch.stack([normalized.indices.long(), targets]),
        batch=torch.repeat_interleave(offsets.diff(), output_size=len(nodes)),
        ptr=offsets,
        y=graphs.labels[items],
        normalized=normalized,
    )
