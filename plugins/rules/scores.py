"""Conformal scores, [N, K]: the lower a class's score, the more plausible it is. None reads a label.

LAC     1 - p_k
APS     (the mass of the likelier classes) + U p_k           U is uniform on [0, 1], or 1
RAPS    APS + penalty max(0, rank of k - free_ranks)
DAPS    (1 - a) APS + a (the neighbours' mean APS)
SNAPS   (1 - a - b) APS + a (that mean) + b (the mean APS of the nodes with the most similar features)
"""

import numpy as np
import torch
from torch import Tensor

from calkit import Csr, Graph
from calkit.nn import looped_adjacency


def lac(probs: Tensor) -> Tensor:
    """Without the 1, which would round small probabilities away."""
    return -probs


def aps(probs: Tensor, draws: Tensor | None, penalty: float = 0, free_ranks: int = 0) -> Tensor:
    order = _likeliest_first(probs)
    ordered = probs.gather(1, order)
    scores = ordered.cumsum(1)
    if draws is not None:
        scores.addcmul_(ordered, draws[:, None] - 1)
    if penalty:
        scores += penalty * (torch.arange(probs.shape[1], device=probs.device) + 1 - free_ranks).clamp(min=0)
    return ordered.scatter_(1, order, scores)


def _likeliest_first(probs: Tensor) -> Tensor:
    """Positive floats sort as their bits do, and NumPy sorts integers many times as fast as torch does."""
    if not probs.is_cpu or probs.dtype != torch.float32:
        return probs.argsort(dim=1, descending=True, stable=True)
    keys = probs.view(torch.int32).long().neg_().numpy()
    keys <<= 32
    keys |= np.arange(probs.shape[1])
    keys.sort(1)
    keys &= 2**32 - 1
    return torch.from_numpy(keys)


def neighbour_mean(graph: Graph, scores: Tensor) -> Tensor:
    """A node without neighbours keeps its own scores, so that its set is no larger for that."""
    if graph.merged() is not graph:
        # A node of another type stands for the scored nodes beyond it.
        return neighbour_mean(graph.merged(), graph.for_all_types(scores.float()))[: len(scores)].to(
            scores.dtype
        )
    if graph.weights is not None:
        return _weighted_mean(graph, scores.float()).to(scores.dtype)
    adjacency, own = looped_adjacency(graph), scores.float()
    count = adjacency.offsets.diff()[:, None] - 1
    return torch.where(count > 0, (adjacency @ own - own) / count.clamp(min=1), own).to(scores.dtype)


def _weighted_mean(graph: Graph, own: Tensor) -> Tensor:
    """Neighbours that together weigh less than one usual edge leave the rest to the node's own scores."""
    matrix = graph.adjacency
    weights = matrix.entry_values().masked_fill(matrix.indices == matrix.rows_of_entries(), 0)
    between = Csr(matrix.offsets, matrix.indices, graph.num_nodes, weights)
    total = between @ own.new_ones(len(own), 1)
    return (between @ own + (1 - total).clamp(min=0) * own) / total.clamp(min=1)
