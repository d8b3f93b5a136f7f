"""Beta calibration (Kull et al., AISTATS 2017): z' = a log(p) + c, with an a >= 0 and a c for each class.

With two classes that is logit(p') = a log(p) - b log(1 - p) + c.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import calkit
from calkit import Batch, NonNegative, Problem, Shapes
from calkit_plugins.scaling.affine import fit_affine
from calkit_plugins.scaling.temperature import Sample, fit_temperature

# Two classes have three parameters. They need a ridge only to stay finite when the classes are separable.
_TWO_CLASS_RIDGE = 0.05


class ClassPowers(torch.nn.Module):
    power: Tensor
    bias: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("power", torch.ones(classes))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, batch: Batch) -> Tensor:
        return torch.addcmul(self.bias, batch.logits.log_softmax(1), self.power)


class BetaCalibration(calkit.Calibrator):
    """A power and a factor on each class's probability. It may change predictions.

    `penalty` multiplies a ridge that draws it towards temperature scaling; 0 gives the textbook form.
    """

    penalty: NonNegative = 1.0

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return ClassPowers(shapes.classes)

    def solve(self, module: ClassPowers, problem: Problem) -> None:
        sample = Sample.of(problem)
        temperature, classes = fit_temperature(sample), sample.classes
        sample.map(lambda z: torch.from_numpy(z).log_softmax(0).numpy() / temperature)
        ridge = self.penalty * (classes if classes > 2 else _TWO_CLASS_RIDGE) / sample.rows
        power, bias = _fit_monotone(sample, ridge)
        module.power.copy_(torch.from_numpy(power / temperature))
        module.bias.copy_(torch.from_numpy(bias))


def _fit_monotone(sample: Sample, ridge: float) -> tuple[NDArray, NDArray]:
    """A power that comes out negative is set to 0, and the rest are fitted again."""
    free, no_bias = np.ones(sample.classes, bool), np.zeros(sample.classes, np.float32)
    while True:
        change, bias = fit_affine(sample, np.full(sample.classes, ridge), ridge, no_bias)
        power = (1 + change) * free
        if not (power < 0).any():
            return power, bias
        free &= power >= 0
        sample.map(partial(np.multiply, free[:, None]))


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"beta": BetaCalibration}
