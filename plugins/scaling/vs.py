"""Vector scaling (Guo et al., ICML 2017): z' = t * z + b, with a scale and a bias for each class."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import calkit
from calkit import Batch, NonNegative, Problem, Shapes
from calkit_plugins.scaling.affine import doubt, fit_affine
from calkit_plugins.scaling.temperature import Sample, fit_temperature


class ClassScales(torch.nn.Module):
    """t is scale / temperature."""

    temperature: Tensor

    def __init__(self, classes: int, trains_bias: bool) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.scale = torch.nn.Parameter(torch.ones(classes))
        self.bias = torch.nn.Parameter(torch.zeros(classes), requires_grad=trains_bias)

    def forward(self, batch: Batch) -> Tensor:
        return torch.addcmul(self.bias, batch.logits, self.scale / self.temperature)


class VectorScaling(calkit.IterativeCalibrator):
    """A scale and a bias for each class, drawn towards temperature scaling. It may change predictions.

    The ridge on both is `penalty` * classes / items; 0 gives the textbook form. The released form has
    no ridge and no bias.
    """

    penalty: NonNegative = 1.0

    presets: ClassVar = calkit.paper_presets()

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return ClassScales(shapes.classes, trains_bias=not self.released)

    def solve(self, module: ClassScales, problem: Problem) -> None:
        if not self.released:
            self._minimise_nll(module, problem)
        if self.released or self.loss != "nll":
            super().solve(module, problem)

    def _minimise_nll(self, module: ClassScales, problem: Problem) -> None:
        temperature = fit_temperature(Sample.of(problem))
        sample = Sample.of(problem).map(lambda z: z / temperature)
        pivot, ridge = _pivots(sample), self.penalty * sample.classes / sample.rows
        sample.map(lambda z: z - pivot[:, None])
        change, bias = fit_affine(sample, np.full(sample.classes, ridge), ridge, usual_bias=pivot)
        module.temperature.fill_(temperature)
        module.scale.detach().copy_(torch.from_numpy(1 + change))
        module.bias.detach().copy_(torch.from_numpy(bias - (1 + change) * pivot))


def _pivots(sample: Sample) -> NDArray:
    """Each class's mean logit where it is in doubt. Scaling about it is no bias in disguise."""
    moment, mass = np.zeros((2, sample.classes))
    for block, weights in zip(sample.blocks, sample.weights, strict=True):
        weight = doubt(block) * weights
        moment += np.einsum("kr,kr->k", weight, block)
        mass += weight.sum(1)
    return (moment / (mass + 1e-30)).astype(np.float32)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"vs": VectorScaling}
