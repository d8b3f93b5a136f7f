"""An expert or a gate by itself, called as a mixture calls it, with a dense result."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.errors import PluginError
from calkit.nn.batch import Batch
from calkit.nn.context import Shapes
from calkit.nn.mixture import Mixture, count_of
from calkit.ops.aggregation import expert_shares
from calkit.testing.probes import shaken
from calkit.testing.rules import Subject
from calkit.testing.samples import CLASSES, NODES, Sample


class Part(Module):
    """batch -> [rows, columns]. `inner` is the plugin's module."""

    inner: Module

    def raw(self, batch: Batch) -> Any:
        return self.inner(batch)


class _Expert(Part):
    def __init__(self, subject: Subject, shapes: Shapes) -> None:
        super().__init__()
        self.inner = subject.registry.expert(subject.entry.name, shapes, **subject.options)
        self.name, self.outputs = subject.entry.name, shapes.outputs

    def forward(self, batch: Batch) -> Tensor:
        mixture = Mixture([(self.name, self.inner)], _Everyone(count_of(self.inner)), self.outputs)
        mixture.training = self.training
        output = mixture(batch)
        _expect(output.dtype == torch.float32, f"It returns {output.dtype}.")
        return output


class _Everyone(Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.indices, self.weights = torch.arange(count), torch.linspace(1, 0.5, count)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return self.indices.expand(batch.size, -1), self.weights.expand(batch.size, -1), torch.zeros(())


class _Gate(Part):
    """The columns are each expert's weight, and then the auxiliary loss."""

    def __init__(self, subject: Subject, shapes: Shapes, count: int) -> None:
        super().__init__()
        self.inner = subject.registry.gate(subject.entry.name, shapes, count, **subject.options)
        self.count, generator = count, torch.Generator().manual_seed(0)
        self.outputs = torch.randn(NODES, count, shapes.outputs, generator=generator)

    def raw(self, batch: Batch) -> Any:
        reads_outputs = getattr(self.inner, "reads_outputs", False)
        return self.inner(batch, *[batch.take(self.outputs)] * reads_outputs)

    def forward(self, batch: Batch) -> Tensor:
        indices, weights, loss = _checked_routing(self.raw(batch), batch, self.count)
        shares = expert_shares(batch.take(indices), batch.take(weights), 0, self.count)
        return torch.cat([shares, (loss * self.training).expand(batch.size, 1)], dim=1)


def _checked_routing(routing: Any, batch: Batch, count: int) -> tuple[Tensor, Tensor, Tensor]:
    is_triple = isinstance(routing, tuple) and [isinstance(part, Tensor) for part in routing] == [True] * 3
    _expect(is_triple, "It does not return three tensors.")
    indices, weights, loss = routing
    came = ", ".join(f"{str(part.dtype).removeprefix('torch.')} {list(part.shape)}" for part in routing)
    fits = indices.ndim == 2 and len(indices) in (batch.size, NODES) and weights.shape == indices.shape
    typed = (indices.dtype, weights.dtype) == (torch.int64, torch.float32)
    _expect(fits and typed and not loss.ndim, f"It returns {came}.")
    _expect(((indices >= 0) & (indices < count)).all(), f"It chooses an expert outside 0 to {count - 1}.")
    return routing


def _expect(holds: Any, problem: str) -> None:
    if not holds:
        raise PluginError(problem)


def part_of(subject: Subject, sample: Sample, outputs: int = 1, count: int = 4, adapt: bool = True) -> Part:
    """In eval mode. With `adapt` it stands for a fitted module, and without for one that is to be loaded."""
    shapes = replace(Shapes.of(sample.graph, CLASSES), outputs=outputs)
    part = _Expert(subject, shapes) if subject.entry.kind == "expert" else _Gate(subject, shapes, count)
    if adapt:
        sample.context().adapt(part)
        shaken(part)
    return part.eval()
