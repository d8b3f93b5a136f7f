"""Attention over a sparse matrix's entries, in one pass that stores nothing per entry."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import leaky_relu

from calkit.errors import InputError
from calkit.ops.activation import Activation
from calkit.ops.arguments import expect, expect_sparse
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.buffers import empty, with_contiguous_rows
from calkit.ops.csr import Csr
from calkit.ops.row_blocks import RowBlock, row_blocks
from calkit.ops.segments import segment_reduce
from calkit.ops.sparse_product import native_handle

SLOPE = 0.2
_TWIN_FLOATS = 1 << 21


class _Settings(NamedTuple):
    matrix: Csr
    product: bool
    dropout: Activation
    for_backward: bool


def edge_softmax(
    matrix: Csr, query: Tensor, key: Tensor, states: Tensor, *, product: bool = False, dropout: float = 0.0
) -> Tensor:
    """out[r, h] = sum_j dropout(softmax over j of score[r, j, h]) * states[j, h], over the entries of row r.

    The score is leaky_relu(matrix[r, j] * (query[r, h] + key[j, h]), 0.2); with `product`, query and key are
    multiplied. `query` is [rows, heads], `key` [sources, heads] and `states` [sources, heads * width].
    An empty row gives zeros. Pass dropout=0 outside training.
    """
    expect(states, "states", None, None)
    expect_sparse(matrix, "matrix", states)
    expect(states, "states", matrix.shape[1], None)
    expect(query, "query", matrix.shape[0], None, like=states)
    heads, columns = query.shape[1], states.shape[1]
    expect(key, "key", len(states), heads, like=states)
    if not 0 < heads <= columns or columns % heads:
        raise InputError(f"The {columns} columns of states cannot be shared equally among {heads} heads.")
    if matrix.row_scale is not None or matrix.column_scale is not None:
        raise InputError("Attention makes its own weights: pass a matrix without scales, as graph.adjacency.")
    settings = _Settings(matrix, bool(product), Activation(False, dropout), torch.is_grad_enabled())
    op = _EdgeSoftmax if runs_natively(states) else _PortableEdgeSoftmax
    return op.apply(settings, query, key, states)


def sampled_product(matrix: Csr, left: Tensor, right: Tensor) -> Csr:
    """The constant matrix that holds <left[r], right[j]> wherever `matrix` has an entry (r, j)."""
    expect(left, "left", None, None)
    expect_sparse(matrix, "matrix", left)
    expect(left, "left", matrix.shape[0], None)
    expect(right, "right", matrix.shape[1], left.shape[1], like=left)
    left, right = with_contiguous_rows(left.detach()), with_contiguous_rows(right.detach())
    values = left.new_empty(matrix.nnz)
    if runs_natively(left):
        for part in row_blocks(matrix):
            operands = (part.at_rows(left), right, part.at_entries(values))
            extension.run("sampled_product", part.matrix.cached(native_handle), *operands, launch(left))
    else:
        for block in _blocks(matrix, left.shape[1]):
            values[block.entries] = (left[block.targets] * right[block.sources]).sum(1)
    return Csr(matrix.offsets, matrix.indices, matrix.shape[1], values)


class _EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *inputs: Tensor) -> Tensor:
        query, key, states = map(with_contiguous_rows, inputs)
        out, tangent, summary = empty(states, len(query), states.shape[1]), None, None
        if settings.for_backward:
            tangent, summary = empty(out, *out.shape), empty(out, len(query), 3 * query.shape[1])
        # Dropout's draws depend on a row's number in the whole matrix.
        for block in (
            [RowBlock(settings.matrix)] if settings.dropout.threshold else row_blocks(settings.matrix)
        ):
            tensors = (block.at_rows(query), key, states, *map(block.at_rows, (out, tangent, summary)))
            operands = (*tensors, settings.product, settings.dropout)
            extension.run("edge_softmax", block.matrix.cached(native_handle), operands, launch(out))
        ctx.settings = settings
        ctx.save_for_backward(query, key, states, out, tangent, summary)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, tensors = ctx.settings, ctx.saved_tensors
        grads = [empty(grad, *tensor.shape) for tensor in tensors[:3]]
        operands = (*tensors, settings.product, settings.dropout)
        extension.run(
            "edge_softmax_backward",
            settings.matrix.T.cached(native_handle),
            operands,
            with_contiguous_rows(grad),
            *grads,
            launch(grad),
        )
        return None, *grads


class _Block(NamedTuple):
    """Some whole rows. `offsets` count from their first entry; `targets` and `sources` are per entry."""

    rows: slice
    entries: slice
    offsets: Tensor
    targets: Tensor
    sources: Tensor

    def gather(self, query: Tensor, key: Tensor, states: Tensor) -> list[Tensor]:
        return [query[self.targets], key[self.sources], states[self.sources]]


def _blocks(matrix: Csr, width: int) -> Iterator[_Block]:
    """Cuts the rows so that a block's entries times `width` stay small, but for a single long row."""
    starts = torch.arange(0, matrix.nnz, max(_TWIN_FLOATS // max(width, 1), 1), device=matrix.device)
    firsts = (torch.searchsorted(matrix.offsets, starts, right=True) - 1).unique().tolist()
    for first, end in zip(firsts, [*firsts[1:], matrix.shape[0]], strict=False):
        offsets = matrix.offsets[first : end + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        targets = first + torch.repeat_interleave(offsets.diff())
        yield _Block(
            slice(first, end), entries, offsets - offsets[0], targets, matrix.indices[entries].long()
        )


def _attend(settings: _Settings, block: _Block, query: Tensor, key: Tensor, states: Tensor) -> Tensor:
    """The op on one block, from the query, key and states of each of its entries."""
    matrix, heads, rows = settings.matrix, query.shape[1], block.targets - block.rows.start
    scores = query * key if settings.product else query + key
    scores = leaky_relu(
        scores if matrix.values is None else matrix.values[block.entries, None] * scores, SLOPE
    )
    weights = (scores - segment_reduce(scores.detach(), block.offsets, "max")[rows]).exp()
    weights = weights / segment_reduce(weights, block.offsets)[rows]
    if settings.dropout.threshold:
        places = (block.targets * matrix.shape[1] + block.sources)[:, None]
        kept = settings.dropout.keeps(places * heads + torch.arange(heads, device=places.device))
        weights = weights * kept * settings.dropout.scale
    return segment_reduce((weights[:, :, None] * states.unflatten(1, (heads, -1))).flatten(1), block.offsets)


class _PortableEdgeSoftmax(torch.autograd.Function):
    """Works a block at a time, and computes each again for its gradients, so that no block is kept."""

    @staticmethod
    def forward(ctx: Any, settings: _Settings, query: Tensor, key: Tensor, states: Tensor) -> Tensor:
        out = states.new_zeros(len(query), states.shape[1])
        for block in _blocks(settings.matrix, out.shape[1]):
            out[block.rows] = _attend(settings, block, *block.gather(query, key, states))
        ctx.settings = settings
        ctx.save_for_backward(query, key, states)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        for block in _blocks(ctx.settings.matrix, grad.shape[1]):
            leaves = [tensor.requires_grad_() for tensor in block.gather(*inputs)]
            with torch.enable_grad():
                grads = torch.autograd.grad(_attend(ctx.settings, block, *leaves), leaves, grad[block.rows])
            for total, index, part in zip(
                totals, (block.targets, block.sources, block.sources), grads, strict=True
            ):
                total.index_add_(0, index, part)
        return None, *totals
