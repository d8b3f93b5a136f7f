"""The dense half of `product_sum` on a GPU, by torch's matrix product. The arguments are the CPU kernel's."""

import torch
from torch import Tensor

from calkit.ops.sparse_product import Segments

DenseTerm = tuple[Tensor, Tensor, Segments]

# With so few columns on the left, reading and writing the sum is most of the cost, so terms share a product.
_NARROW = 64


def dense_sum(terms: list[DenseTerm], bias: Tensor | None, out: Tensor) -> None:
    narrow, wide = _by_width(terms)
    if narrow:
        left, depths = _side_by_side(narrow)
        joined = out.new_zeros(sum(depths), out.shape[1])
        for rows, (_, right, segments) in zip(joined.split(depths), narrow, strict=True):
            _copy(right, rows, segments)
        if bias is None:
            torch.mm(left, joined, out=out)
        else:
            torch.addmm(bias, left, joined, out=out)
    else:
        out[:] = 0 if bias is None else bias
    for left, right, segments in wide:
        for source, target, width in segments:
            out[:, target : target + width].addmm_(left, right[:, source : source + width])


def dense_sum_backward(terms: list[DenseTerm], grad_bias: Tensor | None, grad: Tensor) -> None:
    narrow, wide = _by_width(terms)
    if grad_bias is not None:
        torch.sum(grad, 0, out=grad_bias)
    if narrow:
        left, depths = _side_by_side(narrow)
        for rows, (_, grad_right, segments) in zip((left.T @ grad).split(depths), narrow, strict=True):
            _copy(rows, grad_right, segments)
    for left, grad_right, segments in wide:
        for source, target, width in segments:
            grad_right[:, target : target + width] = left.T @ grad[:, source : source + width]


def _by_width(terms: list[DenseTerm]) -> tuple[list[DenseTerm], list[DenseTerm]]:
    narrow = [term for term in terms if term[0].shape[1] <= _NARROW]
    return narrow, [term for term in terms if term[0].shape[1] > _NARROW]


def _side_by_side(terms: list[DenseTerm]) -> tuple[Tensor, list[int]]:
    lefts = [left for left, _, _ in terms]
    return torch.cat(lefts, dim=1) if len(lefts) > 1 else lefts[0], [left.shape[1] for left in lefts]


def _copy(read: Tensor, written: Tensor, segments: Segments) -> None:
    for source, target, width in segments:
        written[:, target : target + width] = read[:, source : source + width]
