"""From edge weights as users give them to an adjacency matrix in which a usual edge weighs 1."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.ops.csr import Csr
from calkit.utils.checks import as_tensor

NAMES = ("edge_weight", "edge_weights", "weight", "weights")  # only what is called so is taken for weights
HEAVIEST = 1e12  # times the usual weight, so that products of degrees stay within float32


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
    wrong = ~(np.isfinite(weights) & (weights >= 0))
    return int(wrong.argmax()) if wrong.any() else None


def wrong_weight(edge: str, weight: float) -> str:
    return f"{edge} has the weight {weight:g}, but an edge's weight must be finite and not negative."


def summed(edges: Tensor, weights: np.ndarray, shape: tuple[int, int]) -> tuple[Any, float]:
    """A SciPy matrix with a row per target, and what its 1 stands for. An edge of weight 0 is none."""
    import scipy.sparse

    # Rounding to float32 makes weights from a text file equal those from the tensor that it was written from.
    exponent = int(np.frexp(weights.max(initial=0))[1]) - 1
    values = np.ldexp(weights, -exponent).astype(np.float32).astype(np.float64)
    source, target = edges.cpu().numpy().astype(np.int32, copy=False)
    matrix = scipy.sparse.coo_array((values, (target, source)), shape).tocsr()
    matrix.eliminate_zeros()
    return matrix, 2.0**exponent


def usual_weight(matrix: Any) -> float:
    """The median, over rows, of a row's heaviest entry: many faint edges do not move it, nor a few heavy."""
    starts = matrix.indptr[:-1][np.diff(matrix.indptr) > 0]
    heaviest = np.maximum.reduceat(matrix.data, starts) if matrix.nnz else np.ones(1)
    return float(np.quantile(heaviest, 0.5, method="higher"))


def in_units(matrix: Any, unit: float) -> Csr:
    """If all entries equal the unit, no values are kept, exactly as for a graph without weights."""
    matrix.sort_indices()
    values = (matrix.data / unit).clip(np.finfo(np.float32).tiny, HEAVIEST).astype(np.float32)
    return Csr(matrix.indptr, matrix.indices, matrix.shape[1], None if (values == 1).all() else values)


def weighted_adjacency(
    edges: Tensor, weights: np.ndarray, nodes: int, undirected: bool, self_loops: bool
) -> tuple[Csr, float]:
    """Row i has the weights of the edges into i, in units of the usual weight, which comes second."""
    from scipy.sparse import diags_array

    matrix, scale = summed(edges, weights, (nodes, nodes))
    if undirected:
        # A sum would double just those edges that are listed both ways.
        matrix = matrix.maximum(matrix.T)
    loops = matrix.diagonal()
    between = matrix - diags_array(loops) if loops.any() else matrix
    unit = usual_weight(between if between.nnz else matrix)
    if self_loops:
        matrix = matrix + diags_array(np.where(loops > 0, 0, unit))
    return in_units(matrix, unit).to(edges.device), unit * scale


def row_sums(matrix: Csr) -> Tensor:
    """Whole numbers if the matrix has no values."""
    if matrix.values is None:
        return matrix.offsets.diff()
    return torch.segment_reduce(matrix.values.double(), "sum", offsets=matrix.offsets, unsafe=True).float()
