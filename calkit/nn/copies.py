"""Labelled nodes that are copies of one another, as oversampling or a repeated export leaves them."""

import numpy as np
import torch
from torch import Tensor

from calkit.graph import Graph
from calkit.nn.context import Context
from calkit.ops.csr import Csr

_CHUNK = 1 << 20  # entries at a time


def originals(context: Context, labels: Tensor) -> Tensor | None:
    """[N]: for each node, the first of its copies or itself. None if there are no copies.

    Nodes are copies if they have the same features (without any, the same logits) and the same known label,
    and no other node has those features. Features that unlabelled nodes share are merely common.
    """
    graph = context.graph
    nodes, group = graph.cached(_repeated_features) if graph.num_features else _repeated(context.logits)
    if graph.types is not None:
        # A merged graph's other nodes repeat the rows of their neighbours.
        is_scored = nodes < graph.num_scored
        is_scored &= np.bincount(group, is_scored)[group] > 1
        nodes, group = nodes[is_scored], group[is_scored]
    if not len(nodes):
        return None
    theirs, count = labels.cpu().numpy()[nodes], group.max() + 1
    lowest, highest = np.full(count, theirs.max()), np.full(count, -1)
    np.minimum.at(lowest, group, theirs)
    np.maximum.at(highest, group, theirs)
    copied = ((lowest == highest) & (lowest >= 0))[group]
    if not copied.any():
        return None
    nodes, group = nodes[copied], group[copied]
    _, first, member = np.unique(group, return_index=True, return_inverse=True)
    original = np.arange(len(labels))
    original[nodes] = nodes[first][member]
    return torch.from_numpy(original).to(labels.device)


def _repeated_features(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    assert graph.features is not None
    return _repeated(graph.features)


def _repeated(table: Tensor | Csr) -> tuple[np.ndarray, np.ndarray]:
    """The rows that equal another row, and a number for each that equal rows share."""
    _, group, sizes = np.unique(_row_hashes(table), return_inverse=True, return_counts=True)
    rows = np.flatnonzero(sizes[group] > 1)
    return rows, group[rows]


def _row_hashes(table: Tensor | Csr) -> np.ndarray:
    """The entries' bits times a random number for each column, summed modulo 2^64: exact in any order."""
    factors = np.random.default_rng(0).integers(2**64, size=table.shape[1], dtype=np.uint64)
    if isinstance(table, Csr):
        terms = factors[table.indices.cpu().numpy()] * table.entry_values().cpu().numpy().view(np.uint32)
        sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
        return np.diff(sums[table.offsets.cpu().numpy()])
    blocks = table.split(max(_CHUNK // table.shape[1], 1))
    return np.concatenate([block.cpu().contiguous().numpy().view(np.uint32) @ factors for block in blocks])
