"""Two ways to turn a number t for each node into a positive scale of its logits z."""

import math

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import softplus

_SOFTPLUS_IS_ONE = math.log(math.e - 1)
_LEAST_SCALE = 1e-2  # keeps the logits apart in float32, so no prediction is lost in a tie


class NodeScale(Module):
    """z / T * softplus(t + c), where softplus(c) = 1. A `NodeTemperature` sets T by temperature scaling.

    t counts only once training has begun, so the untrained module is exactly temperature scaling. After
    training, the fit sets `trained` to the share of t that held-out nodes support.
    """

    temperature: Tensor
    trained: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("trained", torch.zeros(()))

    def begun(self) -> Tensor:
        """1 once there has been a training pass, and 0 before; after the fit, that share."""
        return self.trained.fill_(1) if self.training else self.trained

    def forward(self, logits: Tensor, t: Tensor) -> Tensor:
        scale = softplus(t * self.begun() + _SOFTPLUS_IS_ONE).clamp(min=_LEAST_SCALE)
        return logits * (scale / self.temperature)


class ReleasedScale(Module):
    """z * softplus(t), as in the released code of CaGCN and GETS."""

    def forward(self, logits: Tensor, t: Tensor) -> Tensor:
        return logits * softplus(t)
