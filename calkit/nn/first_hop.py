"""An expert's graph convolutions, on the fast path."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from calkit.nn.batch import Batch
from calkit.nn.mixture import LastHop
from calkit.nn.stacked import Input, InputLayer
from calkit.ops.csr import Csr


class FirstHop(Module):
    """batch -> matrix @ [inputs side by side] @ weight + bias, which is the `hidden` of a `LastHop`.

    The inputs are propagated once, not in every epoch, and only `batch.sources` get a row. For a row at every
    node, pass `batch.everywhere`. `matrix` is `graph.normalized` unless another is given.
    """

    def __init__(self, inputs: Sequence[Input], width: int) -> None:
        super().__init__()
        self.layer = InputLayer([inputs], width)
        self.bias = Parameter(torch.zeros(width))

    def forward(self, batch: Batch, matrix: Csr | None = None) -> Tensor:
        return batch.shared(
            (self, matrix), lambda: batch.convolve(self.layer(batch.context), self.bias, matrix=matrix)
        )


class GCNExpert(Module):
    """Two graph convolutions on `inputs`, with ReLU and dropout between: a `FirstHop` and a `LastHop`."""

    replayable, hops = True, 2

    def __init__(self, inputs: Sequence[Input], hidden: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.first, self.last, self.dropout = FirstHop(inputs, hidden), Linear(hidden, outputs), dropout

    def forward(self, batch: Batch) -> LastHop:
        return LastHop(self.first(batch), self.last.weight.T, self.last.bias, relu=True, dropout=self.dropout)
