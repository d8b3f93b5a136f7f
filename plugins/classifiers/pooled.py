"""The MaxEnt abstract's graph classifier: four GCN layers with tanh, max and mean pooling, a linear map."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calkit import InputError, ops
from calkit.classifiers import PooledNetwork

LAYERS, WIDTH = 4, 64
_MAXIMUM = 2  # torch's number for that mode of embedding_bag


class _Tanh(torch.autograd.Function):
    """tanh as 2 sigmoid(2 x) - 1, because torch's CPU sigmoid is ten times faster than its tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = (2 * x).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


class PooledGCN(PooledNetwork):
    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        shapes = pairwise([features, *[WIDTH] * LAYERS])
        self.weights = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(shape)) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(2 * WIDTH, classes)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def standardise(self, features: Tensor) -> None:
        """Centre and scale the columns that are not flags, since tanh saturates on large ones."""
        spread, centre = torch.std_mean(features, dim=0, correction=0)
        scaled = ((features != 0) & (features != 1)).any(dim=0)
        self.centre, self.spread = centre.where(scaled, 0), spread.where(scaled & (spread > 0), 1)

    def batch_logits(self, batch: Any) -> Tensor:
        if batch.x.shape[1] != len(self.centre):
            raise InputError(
                f"The graphs have {batch.x.shape[1]} features, but the model {len(self.centre)}."
            )
        hidden = (batch.x - self.centre) / self.spread
        for weight, bias in zip(self.weights, self.biases, strict=True):
            hidden = _Tanh.apply(ops.linear(ops.propagate(batch.normalized, hidden), weight, bias))
        # A graph's nodes are adjacent, so each is a "bag": twice as fast as PyG's scatter, and deterministic.
        nodes, starts = torch.arange(len(hidden), device=hidden.device), batch.ptr[:-1]
        # A maximum's own backward pass takes the columns one at a time, so only its places are used.
        *_, largest = torch.embedding_bag(hidden, nodes, starts, mode=_MAXIMUM)
        pooled = [hidden.gather(0, largest), functional.embedding_bag(nodes, hidden, starts, mode="mean")]
        return self.head(torch.cat(pooled, dim=1))
