"""Damaged copies of a graph. With one seed, a stronger damage includes every weaker one."""

from dataclasses import replace

import numpy as np
import torch

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.ops.csr import Csr


def remove_edges(graph: Graph, share: float, seed: int) -> Graph:
    """Each edge goes with probability `share`, together with its reverse. Self loops stay."""
    keys = np.random.default_rng(seed).integers(2**64, size=graph.merged().num_nodes, dtype=np.uint64)
    if types := graph.types:
        relations = {
            key: _thinned(matrix, keys[types.nodes(key[2])], keys[types.nodes(key[0])], share)
            for key, matrix in types.relations.items()
        }
        return Graph.of_types(replace(types, relations=relations), graph.features)
    kept = _thinned(graph.adjacency, keys, keys, share)
    damaged = Graph.from_csr(kept.offsets, kept.indices, weights=kept.values, self_loops=False)
    return damaged.with_features(graph.features)


def _thinned(matrix: Csr, row_keys: np.ndarray, column_keys: np.ndarray, share: float) -> Csr:
    offsets, sources = matrix.offsets.cpu().numpy(), matrix.indices.cpu().numpy()
    # A hash of the two ends gives both directions one draw, with no search for the reverse edge.
    draws = np.repeat(row_keys, np.diff(offsets))
    draws ^= column_keys[sources]
    is_loop = draws == 0
    draws *= np.uint64(0x9E3779B97F4A7C15)
    kept = np.flatnonzero(is_loop | (draws >> np.uint64(32) >= share * 2**32))
    weights = None if matrix.values is None else matrix.values.cpu().numpy()[kept]
    return Csr(np.searchsorted(kept, offsets), sources[kept], matrix.shape[1], weights).to(matrix.device)


def swap_features(graph: Graph, share: float, seed: int) -> Graph:
    """Each feature of each node is, with probability `share`, taken from another node.

    Unlike Gaussian noise this needs no scale, and keeps flags flags and sparse features sparse.
    """
    if graph.features is None:
        raise InputError("The noise shift needs features, but this dataset has none.")
    random = np.random.default_rng(seed)
    donors = random.permutation(graph.num_nodes)
    if isinstance(graph.features, Csr):
        own = graph.features.to_scipy()
        changes = own[donors] - own
        changes.data *= random.random(changes.nnz, np.float32) < share
        return graph.with_features(own + changes)
    swapped = torch.from_numpy(random.random(graph.features.shape, np.float32) < share).to(graph.device)
    return graph.with_features(graph.features[torch.from_numpy(donors)].where(swapped, graph.features))
