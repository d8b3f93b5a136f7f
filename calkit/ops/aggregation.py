"""The fused top-k gated aggregation: the last graph convolution of only those experts that a row chose."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from calkit.errors import InputError
from calkit.ops.activation import Activation, activate
from calkit.ops.arguments import expect, expect_sparse
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.buffers import empty, with_contiguous_rows
from calkit.ops.csr import Csr
from calkit.ops.products import linear, propagate
from calkit.ops.row_blocks import row_blocks
from calkit.ops.sparse_product import native_handle

_FEW_GATHERS = 1 << 16  # they cost less than a dozen calls do


def gated_aggregate(
    matrix: Csr,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    experts: Tensor,
    gates: Tensor,
    *,
    first: int = 0,
    relu: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """out[r] = sum_s gates[r, s] * ((sum_j matrix[r, j] * H[j, e]) @ weight[e] + bias[e]).

    Here e = experts[r, s] - first, and H is dropout(relu(hidden)). `hidden` is [sources, count * width],
    `weight` [count, width, outputs] and `bias` [count, outputs]. A slot whose e is not in [0, count) belongs
    to another group of experts and adds nothing.
    """
    expect(weight, "weight", None, None, None)
    count, width, outputs = weight.shape
    expect_sparse(matrix, "matrix", weight)
    expect(hidden, "hidden", matrix.shape[1], count * width, like=weight)
    expect(bias, "bias", count, outputs, like=weight)
    expect(experts, "experts", matrix.shape[0], None, like=weight, dtype=torch.int64)
    expect(gates, "gates", *experts.shape, like=weight)
    if not 0 <= first < 2**31:
        raise InputError(f"first must be the number of an expert, but it is {first}.")
    if _projecting_first_pays(matrix, experts.shape[1], *weight.shape):
        each = propagate(matrix, linear(activate(hidden, None, relu, dropout), _block_diagonal(weight)))
        return mix(each.unflatten(1, (count, outputs)) + bias, experts, gates, first)
    activation = Activation(relu, dropout)
    if runs_natively(weight):
        settings = (matrix, first, activation, torch.is_grad_enabled())
        return _GatedAggregate.apply(settings, hidden, weight, bias, experts, gates)
    sums = propagate(matrix, activation.portable(hidden)).view(len(experts), count, width)
    shares = expert_shares(experts, gates, first, count)
    return (shares[:, :, None] * sums).flatten(1) @ weight.flatten(0, 1) + shares @ bias


def _projecting_first_pays(matrix: Csr, k: int, count: int, width: int, outputs: int) -> bool:
    """Whether all the experts' outputs fit one cache line, and each state would be gathered many times."""
    gathered = matrix.nnz * min(k, count)
    return count * outputs <= min(width, 16) and gathered > 6 * matrix.shape[1] * count + _FEW_GATHERS


def _block_diagonal(weight: Tensor) -> Tensor:
    return torch.diag_embed(weight.permute(1, 2, 0), dim1=0, dim2=2).flatten(2).flatten(0, 1)


def mix(results: Tensor, experts: Tensor, gates: Tensor, first: int) -> Tensor:
    """[rows, outputs]: the gated sum of `results` [rows, count, outputs], of the experts from `first` on."""
    return (expert_shares(experts, gates, first, results.shape[1])[:, :, None] * results).sum(1)


def expert_shares(experts: Tensor, gates: Tensor, first: int, count: int) -> Tensor:
    """[rows, count]: the weight that each row gives to each of the experts from `first` on."""
    numbers = torch.arange(first, first + count, device=experts.device)
    return torch.where(experts[:, :, None] == numbers, gates[:, :, None], 0).sum(1)


def _operands(hidden: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return with_contiguous_rows(hidden), *(tensor.contiguous() for tensor in others)


class _GatedAggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Csr, int, Activation, bool], *tensors: Tensor) -> Tensor:
        matrix, first, activation, for_backward = ctx.settings = settings
        _, weight, _, experts, _ = tensors
        sums = empty(weight, *experts.shape, weight.shape[1]) if for_backward else None
        out = empty(weight, len(experts), weight.shape[2])
        hidden, weight, bias, experts, gates = _operands(*tensors)
        for block in row_blocks(matrix):
            operands = (hidden, weight, bias, *map(block.at_rows, (experts, gates, sums)), first, activation)
            handle = block.matrix.cached(native_handle)
            extension.run("gated_aggregate", handle, operands, block.at_rows(out), launch(out))
        ctx.save_for_backward(*tensors, sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, first, activation, _ = ctx.settings
        *tensors, sums = ctx.saved_tensors
        hidden, weight, bias, _, gates = tensors
        grads = [empty(weight, *tensor.shape) for tensor in (hidden, weight, bias, gates)]
        scratch = empty(weight, *gates.shape, math.ceil(weight.shape[1] / 16) * 16)
        operands = (*_operands(*tensors), sums, first, activation)
        extension.run(
            "gated_aggregate_backward",
            matrix.T.cached(native_handle),
            operands,
            with_contiguous_rows(grad),
            *grads,
            scratch,
            launch(grad),
        )
        return None, *grads[:3], None, grads[3]
