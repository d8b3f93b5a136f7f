"""Linear layers for several experts at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from calkit.errors import InputError
from calkit.nn.context import Context
from calkit.ops import Term
from calkit.ops.csr import Csr


@dataclass(frozen=True)
class Input:
    """`values(context)` is a constant [N, width] matrix, dense or sparse, and is computed once.

    With `embed`, each reader first sends it through an affine map of its own to that many columns. With
    `standardize`, it is shifted and scaled by the fitted graph's statistics, so that its units do not matter.
    """

    values: Callable[[Context], Tensor | Csr]
    width: int
    embed: int | None = None
    standardize: bool = False
    length: float = 1.0  # the root-mean-square length of a standardised row


def glorot(*shape: int, fan_in: int, fan_out: int) -> Parameter:
    """Uniform random weights, scaled as in Glorot and Bengio (2010)."""
    bound = math.sqrt(6 / (fan_in + fan_out))
    return Parameter(torch.empty(shape).uniform_(-bound, bound))


class InputLayer(Module):
    """For each list of inputs, a linear map from their concatenation to its own block of `width` columns.

    Nothing is concatenated: an input's readers share one product, and embeddings fold into the weights.
    """

    def __init__(self, inputs: Sequence[Sequence[Input]], width: int, *, zero: bool = False) -> None:
        super().__init__()
        self.columns = len(inputs) * width
        fan_in = [sum(each.embed or each.width for each in group) for group in inputs]
        bounds = [0 if zero else math.sqrt(6 / (fan + width)) for fan in fan_in]
        self.readers = ModuleList(
            _Reader(
                each, {block: bounds[block] for block, group in enumerate(inputs) if each in group}, width
            )
            for each in dict.fromkeys(each for group in inputs for each in group)
        )

    def forward(self, context: Context) -> list[Term]:
        """Terms for `batch.convolve` or `ops.product_sum`, whose sum has `columns` columns."""
        return [term for reader in self.readers for term in reader.forward(context)]


class _Reader(Module):
    """One input's weights, for the blocks that read it."""

    mean: Tensor
    scale: Tensor

    def __init__(self, source: Input, bounds: dict[int, float], width: int) -> None:
        super().__init__()
        self.source, self.values, self.blocks = source, source.values, tuple(bounds)
        weight = torch.empty(len(bounds), source.embed or source.width, width).uniform_(-1, 1)
        weight *= torch.tensor(list(bounds.values()))[:, None, None]
        self.weight = Parameter(weight if source.embed else _side_by_side(weight).contiguous())
        if source.embed:
            # The last row is the map's offset.
            bound = source.width**-0.5
            self.embedding = Parameter(
                torch.empty(len(bounds), source.width + 1, source.embed).uniform_(-bound, bound)
            )
        if source.standardize:
            self.register_buffer("mean", torch.zeros(1, source.width))
            self.register_buffer("scale", torch.ones(source.width, 1))

    def adapt(self, context: Context) -> None:
        if self.source.standardize:
            mean, scale = context.cached(lambda _: _statistics(self._read(context)), key=self.source)
            self.mean[0], self.scale[:, 0] = mean, scale * self.source.length

    def _read(self, context: Context) -> Tensor | Csr:
        values = context.cached(self.values)
        if tuple(values.shape) != (len(context.logits), self.source.width):
            needed = [len(context.logits), self.source.width]
            raise InputError(f"An input has the shape {list(values.shape)}, but {needed} is needed.")
        return values

    def forward(self, context: Context) -> list[Term]:
        weight: Tensor = self.weight
        offset = None
        if self.source.embed:
            weight, offset = _side_by_side(torch.bmm(self.embedding, weight)).split([self.source.width, 1])
        if self.source.standardize:
            weight = weight * self.scale
            offset = -self.mean @ weight if offset is None else offset.addmm(self.mean, weight, alpha=-1)
        terms = [Term(self._read(context), weight, self.blocks)]
        return terms if offset is None else [*terms, Term(context.cached(_ones), offset, self.blocks)]


def _side_by_side(stack: Tensor) -> Tensor:
    return stack.transpose(0, 1).flatten(1)


def _ones(context: Context) -> Tensor:
    return context.logits.new_ones(len(context.logits), 1)


def _statistics(values: Tensor | Csr) -> tuple[Tensor, Tensor]:
    """Each column's mean and scale: all columns get the same range, and rows a mean square length of 1."""
    if isinstance(values, Csr):
        entries, columns = values.entry_values().cpu().double(), values.indices.cpu().long()
        mean = entries.new_zeros(values.shape[1])
        reach = mean.scatter_reduce(0, columns, entries.abs(), "amax")
        squares = mean.index_add(0, columns, entries**2) / values.shape[0]
    else:
        chunks = values.split(max((1 << 20) // values.shape[1], 1))
        mean = torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in chunks]).sum(0) / len(values)
        squares = torch.stack([(chunk - mean).square_().sum(0) for chunk in chunks]).sum(0) / len(values)
        reach = torch.maximum(values.amax(0) - mean, mean - values.amin(0))
    # A column that varies by no more than its own rounding is constant.
    scale = torch.where(reach > 1e-5 * mean.abs() + 1e-30, 1 / reach, 0)
    return mean, scale / (squares * scale**2).sum().sqrt().clamp(min=1e-6)


class BlockLinear(Module):
    """`count` linear layers side by side: [n, count * inputs] -> [n, count * outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = glorot(count, inputs, outputs, fan_in=inputs, fan_out=outputs)
        self.bias = Parameter(torch.zeros(count, outputs))

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(1, self.weight.shape[:2]).transpose(0, 1)
        return _side_by_side(torch.baddbmm(self.bias[:, None], blocks, self.weight))
