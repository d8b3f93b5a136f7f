"""What the calibrators with a temperature for each node have in common."""

import math
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import softplus

import calkit

Width = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=64)]

_SOFTPLUS_IS_ONE = math.log(math.e - 1)


class NodeScale(torch.nn.Module):
    """z * softplus(t), as released; or else z / T * softplus(t + c), which is temperature scaling at t = 0.

    In that second form t counts only once training has begun, so the untrained module is exactly TS.
    """

    temperature: Tensor
    trained: Tensor

    def __init__(self, released: bool) -> None:
        super().__init__()
        self.released = released
        if not released:
            self.register_buffer("temperature", torch.ones(()))
            self.register_buffer("trained", torch.zeros(()))

    def begun(self) -> Tensor:
        """1 once there has been a training pass, and 0 before."""
        return self.trained.fill_(1) if self.training else self.trained

    def forward(self, logits: Tensor, t: Tensor) -> Tensor:
        if self.released:
            return logits * softplus(t)
        # The floor keeps the scale positive in float32, so no prediction is lost in a tie.
        return logits * (softplus(t * self.begun() + _SOFTPLUS_IS_ONE).clamp(min=1e-2) / self.temperature)


class FromTemperature(calkit.IterativeCalibrator):
    """A graph calibrator whose module has a `NodeScale` called `scale`. It starts at the TS solution."""

    needs_graph: ClassVar[bool] = True

    def start(self, module: Any, problem: calkit.Problem) -> None:
        if not self.released:
            module.scale.temperature.copy_(self.delegate("ts", problem).temperature.detach().reshape(()))

    @property
    def keeps_predictions(self) -> bool:
        return True
