"""Calibrators that give each node a temperature, and start from temperature scaling."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from calkit.calibration.iterative import IterativeCalibrator
from calkit.calibration.problem import Problem
from calkit.nn.batch import Batch
from calkit.nn.context import Shapes
from calkit.nn.mixture import unmixed
from calkit.nn.node_scale import NodeScale, ReleasedScale
from calkit.ops.replay import is_replayable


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

    def start(self, module: Any, problem: Problem) -> None:
        for part in module.modules():
            if isinstance(part, NodeScale):
                part.temperature.copy_(self.delegate("ts", problem).temperature.detach().reshape(()))

    @property
    def keeps_predictions(self) -> bool:
        return True


class _Scaled(Module):
    def __init__(self, name: str, network: Module, scale: Module) -> None:
        super().__init__()
        self.name, self.network, self.scale = name, network, scale
        self.replayable = is_replayable(network)

    def forward(self, batch: Batch) -> Tensor:
        return self.scale(batch.logits, unmixed(f"of {self.name}", self.network, batch))
