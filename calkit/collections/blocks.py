"""Cutting small graphs out of the one graph that holds them all."""

import torch
from torch import Tensor

from calkit.graph import Graph
from calkit.ops.csr import Csr


class _Symmetric(Csr):
    """Spares each mini-batch's backward pass a transposition."""

    @property
    def T(self) -> Csr:
        return self


def cut_blocks(graph: Graph, first: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Csr]:
    """The nodes first[i] to end[i] - 1, where each range starts among them, and their GCN-weighted adjacency.

    No edge leaves a range, so its edges are one range too, and the cost does not depend on the whole graph.
    """
    whole = graph.normalized
    nodes, offsets = _ranges(first, end)
    entries, entry_offsets = _ranges(whole.offsets[first], whole.offsets[end])
    moved = (offsets[:-1] - first).int().repeat_interleave(entry_offsets.diff(), output_size=len(entries))
    sources = whole.indices.index_select(0, entries) + moved
    rows = _running_sum(whole.offsets[nodes + 1] - whole.offsets[nodes])
    scales = (None if s is None else s.index_select(0, nodes) for s in (whole.row_scale, whole.column_scale))
    matrix = _Symmetric if graph.cached(_is_undirected) else Csr
    weights = None if whole.values is None else whole.values[entries]
    return nodes, offsets, matrix(rows, sources, len(nodes), weights, *scales)


def _is_undirected(graph: Graph) -> bool:
    forward, reverse = graph.adjacency, graph.adjacency.T
    same_edges = forward.offsets.equal(reverse.offsets) and forward.indices.equal(reverse.indices)
    return same_edges and (graph.weights is None or graph.weights.equal(reverse.entry_values()))


def _running_sum(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _ranges(first: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges first[i] to end[i] - 1 joined, and where each starts among them."""
    lengths = end - first
    offsets = _running_sum(lengths)
    moved = (first - offsets[:-1]).repeat_interleave(lengths)
    return moved + torch.arange(len(moved), device=moved.device), offsets
