"""Calibrators that give each node a temperature, and start from temperature scaling."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from calkit.calibration.iterative import IterativeCalibrator
from calkit.calibration.problem import Problem
from calkit.nn.batch import Batch
from calkit.nn.context import Shapes
from calkit.nn.mixture import Mixture, unmixed
from calkit.nn.node_scale import NodeScale, ReleasedScale
from calkit.nn.training import trained_parameters
from calkit.ops.replay import is_replayable

_QUIET = 0.05  # the root mean square of an expert's first outputs; it moves a temperature by 3%


class NodeTemperature(IterativeCalibrator):
    """A subclass defines `network`. It keeps predictions, and is temperature scaling until training gains.

    One that overrides `build` instead gets that start for every `calkit.nn.NodeScale` in its module.
    """

    needs_graph: ClassVar[bool] = True

    def network(self, shapes: Shapes) -> Module:
        """An expert: a module that maps a batch to one number for each node. Larger means more confident."""
        raise NotImplementedError(f"{self.name} must define network(shapes).")

    def build(self, shapes: Shapes) -> Module:
        return _Scaled(self.name, self.network(shapes), ReleasedScale() if self.released else NodeScale())

    def start(self, module: Any, problem: Problem) -> dict[str, float] | None:
        for scale in _scales(module):
            scale.temperature.copy_(self.delegate("ts", problem).temperature.detach().reshape(()))
        if _scales(module):
            batch = Batch(problem.context, problem.calibration, once=True)
            for name, expert, outputs in _experts(module.eval()):
                _quieten(expert, partial(unmixed, name, expert, batch, outputs))
        return None

    def _origin(self, module: Any, batch: Batch) -> Tensor:
        """Temperature scaling, also where a subclass's `start` goes further."""
        if not (scales := _scales(module)):
            return super()._origin(module, batch)
        return scales[0](batch.logits, batch.logits.new_zeros(())).softmax(1)

    @property
    def keeps_predictions(self) -> bool:
        return True


def _scales(module: Module) -> list[NodeScale]:
    return [part for part in module.modules() if isinstance(part, NodeScale)]


def _experts(module: Module) -> Iterator[tuple[str, Module, int]]:
    """Each expert's name, module and number of outputs."""
    for part in module.modules():
        if isinstance(part, _Scaled):
            yield f"of {part.name}", part.network, 1
        elif isinstance(part, Mixture):
            yield from zip(part.labels, part.experts, repeat(part.outputs))


@torch.no_grad()
def _quieten(expert: Module, output: Callable[[], Tensor]) -> None:
    """Scales down a last layer whose random weights would give outputs that training first has to undo.

    That layer is the fewest of the last weights without which the output is 0.
    """
    size = output().square().mean().sqrt().item()
    if not _QUIET < size < math.inf:
        return
    kept, factor = [], 1.0
    for weight in reversed(trained_parameters(expert)):
        kept.append((weight, weight.clone()))
        weight.zero_()
        if not output().any():
            factor = _QUIET / size
            break
    for weight, values in kept:
        weight.copy_(values * factor)


class _Scaled(Module):
    def __init__(self, name: str, network: Module, scale: Module) -> None:
        super().__init__()
        self.name, self.network, self.scale = name, network, scale
        self.replayable = is_replayable(network)
        self.hops = getattr(network, "hops", None)

    def forward(self, batch: Batch) -> Tensor:
        return self.scale(batch.logits, unmixed(f"of {self.name}", self.network, batch))
