"""Propagation and the gated aggregation, composed of a library's sparse product."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain.libraries import Deferred

Product = Callable[[Tensor], Tensor]


def dgl_product(matrix: Any) -> Any:
    return Deferred(_dgl_product, matrix.offsets.int(), matrix.indices, matrix.entry_values(), matrix.shape)


def _dgl_product(offsets: Tensor, indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Product:
    import dgl

    layout = ("csc", (offsets, indices, torch.empty(0, dtype=torch.int32)))
    block = dgl.create_block(layout, num_src_nodes=shape[1], num_dst_nodes=shape[0])
    block.create_formats_()
    return lambda x: dgl.ops.u_mul_e_sum(block, x, values[:, None])


def gated_aggregate(product: Product, experts: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    hidden, weight, bias, gates = leaves
    shares = torch.zeros(len(experts), len(weight)).scatter(1, experts, gates)
    sums = product(hidden).view(len(experts), *weight.shape[:2])
    return (shares[:, :, None] * sums).flatten(1) @ weight.flatten(0, 1) + shares @ bias


def with_gradients(forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    out = forward()
    return [out, *torch.autograd.grad(out, leaves, grad)]
