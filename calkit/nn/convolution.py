"""Graph convolutions of constant inputs, in whichever order costs least."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from calkit.ops import Term, activate, linear, product_sum, propagate
from calkit.ops.csr import Csr

# A multiply-add of a dense product costs about this share of one that must gather its operand.
_DENSE_COST = 0.45


def convolve(
    matrix: Csr,
    terms: Sequence[Term],
    bias: Tensor | None = None,
    columns: int | None = None,
    *,
    once: bool = False,
) -> Tensor:
    """matrix @ sum(input @ weight) + bias.

    Where it pays, matrix @ input is computed on the first call and kept for as long as both exist, so an
    input must not be changed in place. With `once`, nothing is kept.
    """
    columns = terms[0].right.shape[1] if columns is None else columns
    if not once:
        return product_sum([_reordered(matrix, term) for term in terms], bias, columns)
    if (
        any(isinstance(term.left, Csr) for term in terms)
        or sum(term.left.shape[1] for term in terms) >= columns
    ):
        out = propagate(matrix, product_sum(terms, None, columns))
        return out if bias is None else activate(out, bias, relu=False)
    return product_sum([term._replace(left=_propagated(matrix, term.left)) for term in terms], bias, columns)


def _reordered(matrix: Csr, term: Term) -> Term:
    left = term.left
    if isinstance(left, Csr):
        later = _DENSE_COST * matrix.shape[0] * left.shape[1] > left.nnz + matrix.nnz
    else:
        later = left.requires_grad
    if later:
        return Term(matrix, linear(left, term.right), term.blocks)
    kept = matrix.cached(_products)
    if left not in kept:
        with torch.inference_mode(False):
            kept[left] = _propagated(matrix, left)
    return Term(kept[left], term.right, term.blocks)


def _products(matrix: Csr) -> WeakIdKeyDictionary:
    return WeakIdKeyDictionary()


def _propagated(matrix: Csr, constant: Tensor | Csr) -> Tensor:
    return propagate(matrix, constant.to_dense() if isinstance(constant, Csr) else constant)
