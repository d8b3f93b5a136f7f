"""Sums of products of tall matrices, dense or sparse: propagation and linear layers."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from calkit import spill
from calkit.errors import InputError
from calkit.ops import dense_gpu
from calkit.ops.arguments import expect, expect_sparse
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.buffers import empty, with_contiguous_rows
from calkit.ops.csr import Csr
from calkit.ops.row_blocks import RowBlock, row_blocks
from calkit.ops.sparse_product import Segments, multiply, portable_multiply


class Term(NamedTuple):
    """left @ right. With `blocks`, its columns are cut into that many equal blocks, and each is added
    to the block of the sum that has the given number."""

    left: Tensor | Csr
    right: Tensor
    blocks: tuple[int, ...] | None = None


def propagate(matrix: Csr, x: Tensor) -> Tensor:
    """matrix @ x."""
    expect(x, "x", None, None)
    expect_sparse(matrix, "matrix", x)
    expect(x, "x", matrix.shape[1], x.shape[1])
    return (_Propagate.apply if x.requires_grad else propagated)(matrix, x, runs_natively(x))


def propagated(matrix: Csr, x: Tensor, native: bool) -> Tensor:
    if job := spill.current():
        x = x.contiguous()  # random reads then stay within a file of just these columns
    if job and job.cluster and len(blocks := row_blocks(matrix)) > 1:
        return _from_blocks(blocks, x, native)
    if not native:
        return portable_multiply(matrix, x)
    out = empty(x, matrix.shape[0], x.shape[1])
    multiply(matrix, with_contiguous_rows(x), out, ((0, 0, x.shape[1]),))
    return out


def _from_blocks(blocks: Sequence[RowBlock], x: Tensor, native: bool) -> Tensor:
    matrices = [block.matrix for block in blocks]
    out = x.new_empty(sum(matrix.shape[0] for matrix in matrices), x.shape[1])
    parts = spill.map_blocks(partial(propagated, x=x.detach(), native=native), matrices)
    for block, part in zip(blocks, parts, strict=True):
        out[block.rows] = part
    return out


class _Propagate(torch.autograd.Function):
    """It keeps to the forward pass's back end: a GPU's backward pass has a thread of its own."""

    @staticmethod
    def forward(ctx: Any, matrix: Csr, x: Tensor, native: bool) -> Tensor:
        ctx.matrix, ctx.native = matrix, native
        return propagated(matrix, x, native)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _Propagate.apply(ctx.matrix.T, grad, ctx.native), None


def linear(x: Tensor | Csr, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias, for dense or sparse `x` and a weight of the shape [in, out]."""
    return product_sum([Term(x, weight)], bias)


def product_sum(terms: Sequence[Term], bias: Tensor | None = None, columns: int | None = None) -> Tensor:
    """bias + the sum of the terms, in one pass over the result. Terms with blocks need `columns`."""
    if not terms:
        raise InputError("product_sum needs at least one term.")
    first = terms[0].right
    expect(first, "a term's right operand", None, None)
    columns = first.shape[1] if columns is None else columns
    segments = [_checked_segments(term, terms[0], columns) for term in terms]
    if bias is not None:
        expect(bias, "bias", columns, like=first)
    lefts, rights = [term.left for term in terms], [term.right for term in terms]
    if runs_natively(first):
        return _ProductSum.apply(segments, columns, bias, *lefts, *rights)
    return _portable_product_sum(terms, segments, bias, columns)


def _checked_segments(term: Term, first: Term, columns: int) -> Segments:
    if isinstance(term.left, Csr):
        expect_sparse(term.left, "a term's left operand", first.right)
    else:
        expect(term.left, "a term's left operand", None, None, like=first.right)
    expect(term.right, "a term's right operand", term.left.shape[1], None, like=first.right)
    if term.left.shape[0] != first.left.shape[0]:
        raise InputError(f"The terms have {first.left.shape[0]} and {term.left.shape[0]} rows.")
    return _segments(term.blocks and tuple(term.blocks), term.right.shape[1], columns)


@lru_cache(maxsize=256)
def _segments(blocks: tuple[int, ...] | None, width: int, columns: int) -> Segments:
    if not blocks:
        if width != columns:
            raise InputError(f"A term has {width} columns, but the sum has {columns}.")
        return ((0, 0, width),)
    size, rest = divmod(width, len(blocks))
    if rest or min(blocks) < 0 or (max(blocks) + 1) * size > columns or len(set(blocks)) < len(blocks):
        raise InputError(f"{width} columns cannot fill the distinct blocks {blocks} of {columns} columns.")
    runs: list[tuple[int, int, int]] = []
    for position, block in enumerate(blocks):
        if position and block == blocks[position - 1] + 1:
            runs[-1] = (*runs[-1][:2], runs[-1][2] + size)
        else:
            runs.append((position * size, block * size, size))
    return tuple(runs)


def _reversed(segments: Segments) -> Segments:
    return [(target, source, width) for source, target, width in segments]


class _ProductSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, segments: list[Segments], columns: int, bias: Tensor | None, *operands: Any
    ) -> Tensor:
        count = len(segments)
        lefts, rights = operands[:count], operands[count:]
        ctx.segments, ctx.widths = segments, [right.shape[1] for right in rights]
        ctx.sparse = [left if isinstance(left, Csr) else None for left in lefts]
        ctx.save_for_backward(
            *(None if isinstance(left, Csr) else left for left in lefts),
            *(
                right if needed else None
                for right, needed in zip(rights, ctx.needs_input_grad[3:], strict=False)
            ),
        )
        terms = list(zip(lefts, map(with_contiguous_rows, rights), segments, strict=True))
        dense = [(with_contiguous_rows(left), *rest) for left, *rest in terms if isinstance(left, Tensor)]
        sparse = [term for term in terms if isinstance(term[0], Csr)]
        out = empty(rights[0], lefts[0].shape[0], columns)
        filled = bool(dense) or bias is not None or sparse[0][1].shape[1] < columns
        if filled:
            _dense_sum(dense, bias, out)
        for position, (left, right, spans) in enumerate(sparse):
            multiply(left, right, out, spans, accumulate=filled or position > 0)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, count, saved = with_contiguous_rows(grad), len(ctx.segments), ctx.saved_tensors
        needs_bias, *needs = ctx.needs_input_grad[2:]
        grads: list[Tensor | None] = [None] * (2 * count)
        dense = []
        for index, (segments, sparse) in enumerate(zip(ctx.segments, ctx.sparse, strict=True)):
            left = saved[index] if sparse is None else sparse
            if needs[index]:
                # Not `linear`, which would choose the back end again, on a GPU's backward thread.
                right = saved[count + index]
                whole = [_segments(None, len(right), len(right))]
                grads[index] = _ProductSum.apply(whole, len(right), None, _columns(grad, segments), right.T)
            if needs[count + index]:
                grads[count + index] = grad_right = empty(grad, left.shape[1], ctx.widths[index])
                if sparse is None:
                    dense.append((with_contiguous_rows(left), grad_right, _reversed(segments)))
                else:
                    multiply(sparse.T, grad, grad_right, _reversed(segments))
        grad_bias = grad.new_empty(grad.shape[1]) if needs_bias else None
        if dense or needs_bias:
            _dense_sum_backward(dense, grad_bias, grad)
        return None, None, grad_bias, *grads


def _columns(matrix: Tensor, segments: Segments) -> Tensor:
    parts = [matrix[:, target : target + width] for _, target, width in segments]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _dense_sum(terms: list[Any], bias: Tensor | None, out: Tensor) -> None:
    if out.is_cpu:
        extension.run("dense_sum", terms, None if bias is None else bias.contiguous(), out, launch(out))
    else:
        dense_gpu.dense_sum(terms, bias, out)


def _dense_sum_backward(terms: list[Any], grad_bias: Tensor | None, grad: Tensor) -> None:
    if grad.is_cpu:
        extension.run("dense_sum_backward", terms, grad_bias, grad, launch(grad))
    else:
        dense_gpu.dense_sum_backward(terms, grad_bias, grad)


def _portable_product_sum(
    terms: Sequence[Term], segments: list[Segments], bias: Tensor | None, columns: int
) -> Tensor:
    out = terms[0].right.new_zeros(terms[0].left.shape[0], columns)
    for (left, right, blocks), spans in zip(terms, segments, strict=True):
        product = left @ right
        if blocks:
            targets = torch.cat([torch.arange(target, target + width) for _, target, width in spans])
            out.index_add_(1, targets.to(out.device), product)
        else:
            out.add_(product)
    return out if bias is None else out.add_(bias)
