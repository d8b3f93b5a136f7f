"""Noisy top-k routing (Shazeer et al. 2017), with the sums that a balance loss needs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import softplus

from calkit.errors import InputError
from calkit.ops.arguments import expect
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.buffers import empty, with_contiguous_rows

NOISE_FLOOR = 0.01


def route(scores: Tensor, k: int, noise: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's k best of M experts [rows, k], the softmax of their scores [rows, k], and usage [2, M].

    `scores` is [rows, 2 M]: the scores, then the spreads. With `noise` [M, rows], a score gains
    noise * (softplus(spread) + 0.01). Ties go to the lower number. usage[0] sums each expert's weights;
    usage[1] sums its chance of being chosen under fresh noise, or counts its choices if there is none.
    """
    expect(scores, "scores", None, None)
    count, odd = divmod(scores.shape[1], 2)
    if odd or not 1 <= k <= count:
        raise InputError(f"scores needs two columns for each of at least k = {k} experts, and k at least 1.")
    if noise is not None:
        expect(noise, "noise", count, len(scores), like=scores)
        noise = noise.detach().contiguous()
    if runs_natively(scores):
        return _Route.apply(scores, noise, k)
    return _portable_route(scores, k, noise)


def _portable_route(scores: Tensor, k: int, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    clean, spread = scores.chunk(2, dim=1)
    deviation = softplus(spread) + NOISE_FLOOR
    noisy = clean if noise is None else clean + noise.T * deviation
    top, order = noisy.sort(dim=1, descending=True, stable=True)
    experts, gates = order[:, :k], top[:, :k].softmax(1)
    if noise is None or k == clean.shape[1]:
        chance = torch.zeros_like(clean).scatter(1, experts, 1.0)
    else:
        rival = torch.where(noisy > top[:, k, None], top[:, k, None], top[:, k - 1, None])
        chance = torch.special.ndtr((clean - rival) / deviation)
    weights = torch.zeros_like(clean).scatter(1, experts, gates)
    return experts, gates, torch.stack([weights.sum(0), chance.sum(0)])


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, noise: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
        experts = scores.new_empty(len(scores), k, dtype=torch.int64)
        gates, usage = empty(scores, len(scores), k), scores.new_empty(2, scores.shape[1] // 2)
        extension.run("route", with_contiguous_rows(scores), noise, k, experts, gates, usage, launch(scores))
        ctx.mark_non_differentiable(experts)
        ctx.save_for_backward(scores, noise)
        return experts, gates, usage

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any, grad_gates: Tensor, grad_usage: Tensor) -> tuple[Tensor, None, None]:
        scores, noise = ctx.saved_tensors
        grad_scores = empty(scores, *scores.shape)
        grads = (grad_gates.contiguous(), grad_usage.contiguous(), grad_scores)
        k = grad_gates.shape[1]
        extension.run("route_backward", with_contiguous_rows(scores), noise, k, *grads, launch(scores))
        return grad_scores, None, None
