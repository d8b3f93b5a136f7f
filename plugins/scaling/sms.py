"""Structured matrix scaling (Berta et al., arXiv 2511.03685): z' = (I + W) u + b.

u is the log of the temperature-scaled probabilities, with a little of the uniform distribution mixed in.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, NonNegative, Problem, Shapes
from calkit_plugins.scaling.affine import fit_affine
from calkit_plugins.scaling.temperature import Sample, fit_temperature, softmax


class ClassMatrix(torch.nn.Module):
    temperature: Tensor
    uniform: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("uniform", torch.tensor(1e-10))
        self.weight = torch.nn.Parameter(torch.zeros(classes, classes))
        self.bias = torch.nn.Parameter(torch.zeros(classes))

    def forward(self, batch: Batch) -> Tensor:
        probs = (batch.logits / self.temperature).softmax(1)
        u = probs.mul_(1 - self.uniform).add_(self.uniform / len(self.bias)).log_()
        return torch.addmm(u + self.bias, u, self.weight.T)


class StructuredMatrixScaling(calkit.IterativeCalibrator):
    """A matrix and a bias on log-probabilities, drawn towards temperature scaling. It may change predictions.

    Each of b, the diagonal of W and the rest of W has a ridge of `penalty` * its size / items.
    """

    penalty: NonNegative = 1.0

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return ClassMatrix(shapes.classes)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        # L-BFGS keeps about 40 float64 copies of W.
        return super().memory_needed(shapes, context) + 320.0 * shapes.classes**2

    def solve(self, module: ClassMatrix, problem: Problem) -> None:
        sample = Sample.of(problem)
        temperature, classes, uniform = fit_temperature(sample), sample.classes, 1 / (sample.rows + 1)
        sample.map(lambda z: np.log((1 - uniform) * softmax(z / temperature) + uniform / classes))
        ridge = self.penalty * classes / sample.rows
        penalty = ridge * np.where(np.eye(classes), 1, classes - 1)
        weight, bias = fit_affine(sample, penalty, ridge, usual_bias=np.zeros(classes, np.float32))
        fitted = {"temperature": temperature, "uniform": uniform, "weight": weight, "bias": bias}
        module.load_state_dict({name: torch.tensor(value) for name, value in fitted.items()})
        if self.loss != "nll":
            super().solve(module, problem)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"sms": StructuredMatrixScaling}
