"""Bias, ReLU and dropout in one pass, with no stored mask."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from calkit.errors import InputError
from calkit.ops.arguments import expect
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.buffers import empty, with_contiguous_rows
from calkit.ops.replay import each_pass

_LOW_BITS = 2**32 - 1
_TWIN_CHUNK = 1 << 20


class Activation(list[Any]):
    """[relu, threshold, seed, scale], as the kernels take it.

    An element is dropped if the hash of its position and the seed is below the threshold.
    """

    def __init__(self, relu: bool, dropout: float) -> None:
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, but it is {dropout}.")
        self.relu, self.threshold, self.seed, self.scale = (
            bool(relu),
            int(dropout * 2**32),
            0,
            1 / (1 - dropout),
        )
        super().__init__([self.relu, self.threshold, self.seed, self.scale])
        if dropout:
            each_pass(self._reseed)

    def _reseed(self) -> None:
        """From torch's CPU generator, so that every device and back end drops the same elements."""
        self.seed = self[2] = int(torch.randint(2**32, (), device="cpu"))

    def keeps(self, counters: Tensor) -> Tensor:
        """The twin of `random_bits` in csrc/activation.h, on int64 counters."""
        bits = (counters * 0x9E3779B1 & _LOW_BITS) ^ self.seed
        bits = (bits ^ bits >> 16) * 0x7FEB352D & _LOW_BITS
        return (bits ^ bits >> 15) * 0x846CA68B & _LOW_BITS >= self.threshold

    def portable(self, x: Tensor) -> Tensor:
        x = x.relu() if self.relu else x
        if not self.threshold:
            return x
        kept = torch.empty(x.shape, dtype=torch.bool, device=x.device)
        for index, chunk in enumerate(kept.view(-1).split(_TWIN_CHUNK)):
            chunk.copy_(self.keeps(torch.arange(len(chunk), device=x.device) + index * _TWIN_CHUNK))
        return torch.where(kept, x, 0) * self.scale


def activate(x: Tensor, bias: Tensor | None = None, relu: bool = True, dropout: float = 0.0) -> Tensor:
    """dropout(relu(x + bias)) for a matrix `x`. Pass dropout=0 outside training."""
    expect(x, "x", None, None)
    if bias is not None:
        expect(bias, "bias", x.shape[1], like=x)
    activation = Activation(relu, dropout)
    if runs_natively(x):
        return _Activate.apply(x, bias, activation)
    return activation.portable(x if bias is None else x + bias)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        out = empty(x, *x.shape)
        bias = None if bias is None else bias.contiguous()
        extension.run("activate", with_contiguous_rows(x), bias, None, out, activation, launch(x))
        ctx.activation = activation
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (out,) = ctx.saved_tensors
        grad_x = empty(out, *out.shape)
        extension.run("activate", with_contiguous_rows(grad), None, out, grad_x, ctx.activation, launch(out))
        return grad_x, grad_x.sum(0) if ctx.needs_input_grad[1] else None, None
