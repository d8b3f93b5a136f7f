"""From edges as users give them to an adjacency matrix with sorted rows and no repeats."""

import operator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit import spill
from calkit.errors import InputError
from calkit.ops.csr import Csr
from calkit.utils.checks import MAX_EDGES, MAX_NODES, as_integers, require_within

# Entries are scanned this many at a time, which bounds the temporary arrays.
_CHUNK = 1 << 20


def as_edge_index(edge_index: Any, num_nodes: int | None) -> tuple[Tensor, int]:
    """Checked [2, E] edges, and the number of nodes."""
    edges = as_ends(edge_index, "edge_index")
    low, high = (int(end) for end in torch.aminmax(edges)) if edges.numel() else (0, -1)
    num_nodes = high + 1 if num_nodes is None else as_count(num_nodes)
    require_within(num_nodes, MAX_NODES, "nodes")
    if low < 0 or high >= num_nodes:
        node = low if low < 0 else high
        raise InputError(f"edge_index has the node {node}, but there are {num_nodes} nodes, numbered from 0.")
    if not num_nodes:
        raise InputError("A graph without edges needs num_nodes.")
    return edges, num_nodes


def as_ends(edge_index: Any, name: str) -> Tensor:
    edges = as_integers(edge_index, name)
    if not edges.numel():
        edges = edges.reshape(2, 0)
    if edges.ndim != 2 or len(edges) != 2:
        hint = " Transpose it." if edges.ndim == 2 and edges.shape[1] == 2 else ""
        raise InputError(f"{name} must have the shape [2, edges], but it has {list(edges.shape)}.{hint}")
    require_within(edges.shape[1], MAX_EDGES, "edges")
    return edges


def as_count(num_nodes: Any, least: int = 1) -> int:
    if len(shape := getattr(num_nodes, "shape", ())):
        raise InputError(f"num_nodes is an array of the shape {list(shape)}. Pass features as features=.")
    with suppress(TypeError):
        if not isinstance(num_nodes, bool) and (count := operator.index(num_nodes)) >= least:
            return count
    raise InputError(f"num_nodes must be a positive whole number, but it is {num_nodes!r}.")


def adjacency_of(edges: Tensor, nodes: int, undirected: bool, self_loops: bool) -> Csr:
    """Row i lists the sources of the edges into i."""
    source, target = edges.cpu().numpy()
    pairs = [(source, target)] + [(target, source)] * undirected
    pairs += [(np.arange(nodes, dtype=np.int32),) * 2] * self_loops
    # One sort of (target, source) packed into one number orders the rows and brings repeats together.
    whole, half, bits = ("<u4", "<u2", 16) if nodes < 1 << 16 else ("<i8", "<i4", 32)
    keys = spill.empty(sum(len(sources) for sources, _ in pairs), whole)
    halves, start = keys.view(half).reshape(-1, 2), 0
    for sources, targets in pairs:
        halves[start : start + len(sources), 0] = sources
        halves[start : start + len(sources), 1] = targets
        start += len(sources)
    keys.sort()
    keys = keys[: _drop_repeats(keys)]
    offsets = keys.searchsorted(np.arange(nodes + 1, dtype=whole) << bits)
    indices = spill.empty(len(keys), np.int32)
    indices[:] = halves[: len(keys), 0]
    return Csr(offsets, indices, nodes).to(edges.device)


def _drop_repeats(keys: np.ndarray) -> int:
    """Moves the distinct values of a sorted array to its front, and counts them."""
    count = min(len(keys), 1)
    for start in range(1, len(keys), _CHUNK):
        chunk = keys[start : start + _CHUNK]
        new = chunk != keys[start - 1 : start - 1 + len(chunk)]
        fresh = chunk if new.all() else chunk.compress(new)
        if count < start or fresh is not chunk:
            keys[count : count + len(fresh)] = fresh
        count += len(fresh)
    return count


def is_canonical(matrix: Csr, self_loops: bool) -> bool:
    """Whether every row rises strictly and, if `self_loops`, holds its own number."""
    offsets, indices = matrix.offsets.cpu().numpy(), matrix.indices.cpu().numpy()
    bounds = np.unique([0, *offsets.searchsorted(np.arange(0, matrix.nnz, _CHUNK)), len(offsets) - 1])
    for first, end in pairwise(bounds):
        rows = np.arange(first, end, dtype=np.int32).repeat(np.diff(offsets[first : end + 1]))
        columns = indices[offsets[first] : offsets[end]]
        if ((columns[1:] <= columns[:-1]) & (rows[1:] == rows[:-1])).any():
            return False
        if self_loops and np.count_nonzero(rows == columns) < end - first:
            return False
    return True
