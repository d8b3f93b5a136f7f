"""From edge weights as users give them to an adjacency matrix in which a usual edge weighs 1."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit import spill
from calkit.errors import InputError
from calkit.ops.csr import Csr
from calkit.utils.checks import as_tensor

NAMES = ("edge_weight", "edge_weights", "weight", "weights")  # only what is called so is taken for weights
HEAVIEST = 1e12  # times the usual weight, so that products of degrees stay within float32
_ADDED_LOOP = -1.0  # stands for the usual weight until that is known
_LEAST_BLOCK = 1 << 12  # ends of edges


def as_edge_weights(weights: Any, edges: Tensor, where: str = "") -> np.ndarray:
    """[E] float64, finite and not negative. `where` follows the edge in a message."""
    given = as_tensor(weights, "The edge weights")
    if given.shape not in ((edges.shape[1],), (edges.shape[1], 1)):
        raise InputError(
            f"The edge weights{where} have the shape {list(given.shape)}, but there are {edges.shape[1]} "
            "edges, and each needs one number."
        )
    values = given.reshape(-1).cpu().double().numpy()
    if (edge := first_wrong(values)) is not None:
        source, target = edges[:, edge].tolist()
        raise InputError(wrong_weight(f"Edge {edge}{where}, from {source} to {target},", values[edge]))
    return values


def first_wrong(weights: np.ndarray) -> int | None:
    if 0 <= weights.min(initial=0) <= weights.max(initial=0) < np.inf:
        return None
    return int((np.isfinite(weights) & (weights >= 0)).argmin())


def wrong_weight(edge: str, weight: float) -> str:
    return f"{edge} has the weight {weight:g}, but an edge's weight must be finite and not negative."


def summed(
    edges: Tensor, weights: np.ndarray, shape: tuple[int, int], heaviest: float | None = None
) -> tuple[Any, float]:
    """A SciPy matrix with a row per target, and what its 1 stands for. An edge of weight 0 is none.

    For a part of a graph, `heaviest` is the largest weight of the whole.
    """
    import scipy.sparse

    # Rounding to float32 makes weights from a text file equal those from the tensor that it was written from.
    exponent = int(np.frexp(heaviest or weights.max(initial=0))[1]) - 1
    values = np.ldexp(weights, -exponent).astype(np.float32).astype(np.float64)
    source, target = edges.cpu().numpy().astype(np.int32, copy=False)
    matrix = scipy.sparse.coo_array((values, (target, source)), shape).tocsr()
    matrix.eliminate_zeros()
    return matrix, 2.0**exponent


def usual_weight(matrix: Any) -> float:
    """The median, over rows, of a row's heaviest entry: many faint edges do not move it, nor a few heavy."""
    return _median(_heaviest_in_rows(matrix))


def _heaviest_in_rows(matrix: Any) -> np.ndarray:
    starts = matrix.indptr[:-1][np.diff(matrix.indptr) > 0]
    return np.maximum.reduceat(matrix.data, starts) if matrix.nnz else np.empty(0)


def _median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="higher")) if len(values) else 1.0


def in_units(matrix: Any, unit: float) -> Csr:
    matrix.sort_indices()
    return Csr(matrix.indptr, matrix.indices, matrix.shape[1], _divided(matrix.data, unit))


def _divided(weights: np.ndarray, unit: float) -> np.ndarray | None:
    """If all equal the unit, no values are kept, exactly as for a graph without weights."""
    values = spill.empty(len(weights), np.float32)
    for part in spill.chunks(len(values)):
        ratios = np.where(weights[part] == _ADDED_LOOP, 1, weights[part] / unit)
        values[part] = ratios.clip(np.finfo(np.float32).tiny, HEAVIEST)
    return None if values.min(initial=1) == values.max(initial=1) else values


def weighted_adjacency(
    edges: Tensor, weights: np.ndarray, nodes: int, undirected: bool, self_loops: bool
) -> tuple[Csr, float]:
    """Row i has the weights of the edges into i, in units of the usual weight, which comes second."""
    from scipy.sparse import diags_array

    most, offsets = len(weights) * (1 + undirected) + nodes, np.zeros(nodes + 1, np.int64)
    indices, data, of_edges, of_loops = spill.empty(most, np.int32), spill.empty(most, np.float64), [], []
    for first, matrix, scale in _blocks_of_rows(edges.cpu(), weights, nodes, undirected):  # noqa: B007
        loops, place = matrix.diagonal(first), {"offsets": first, "shape": matrix.shape}
        of_edges.append(_heaviest_in_rows(matrix - diags_array(loops, **place) if loops.any() else matrix))
        of_loops.append(loops[loops > 0])
        if self_loops:
            matrix = matrix + diags_array(np.where(loops > 0, 0, _ADDED_LOOP), **place)
        matrix.sort_indices()
        entries = slice(offsets[first], offsets[first] + matrix.nnz)
        offsets[first : first + len(matrix.indptr)] = entries.start + matrix.indptr.astype(np.int64)
        indices[entries], data[entries] = matrix.indices, matrix.data
    unit, count = _median(np.concatenate(of_edges if any(map(len, of_edges)) else of_loops)), offsets[-1]
    return Csr(offsets, indices[:count], nodes, _divided(data[:count], unit)).to(edges.device), unit * scale


def _blocks_of_rows(
    edges: Tensor, weights: np.ndarray, nodes: int, undirected: bool
) -> Iterator[tuple[int, Any, float]]:
    """Each block's first row, and its `summed`. In memory there is one block."""
    firsts, heaviest = [0], weights.max(initial=0)
    if job := spill.current():
        reached = edges.flatten().bincount(minlength=nodes).numpy().cumsum()
        steps = np.arange(0, edges.numel(), max(job.least // 8, _LEAST_BLOCK))
        firsts = np.unique([0, *reached.searchsorted(steps)]).tolist()
    source, target = edges.numpy()
    ways = [_edges_into(firsts, source, target, weights), _edges_into(firsts, target, source, weights)]
    for (first, end), *parts in zip(pairwise([*firsts, nodes]), *ways[: 1 + undirected], strict=True):
        (matrix, scale), *reverse = (
            summed(some, theirs, (end - first, nodes), heaviest) for some, theirs in parts
        )
        # A sum would double just those edges that are listed both ways.
        yield first, matrix.maximum(reverse[0][0]) if undirected else matrix, scale


def _edges_into(
    firsts: list[int], source: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """For each block of rows, its edges and their weights, with the targets numbered from its first row."""
    groups: list[Any] = [slice(None)]
    if len(firsts) > 1:
        blocks = torch.bucketize(
            torch.from_numpy(target), torch.from_numpy(np.array(firsts[1:], target.dtype)), right=True
        )
        ends = blocks.bincount(minlength=len(firsts)).cumsum(0)[:-1].numpy()
        groups = np.split(spill.stable_order(blocks.numpy()), ends)
    for first, chosen in zip(firsts, groups, strict=True):
        yield (
            torch.from_numpy(np.stack([source[chosen], target[chosen] - first], dtype=np.int32)),
            weights[chosen],
        )


def row_sums(matrix: Csr) -> Tensor:
    """Whole numbers if the matrix has no values."""
    if matrix.values is None:
        return matrix.offsets.diff()
    return torch.segment_reduce(matrix.values.double(), "sum", offsets=matrix.offsets, unsafe=True).float()
