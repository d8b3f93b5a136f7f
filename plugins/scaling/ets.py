"""Ensemble temperature scaling (Zhang et al., ICML 2020): p = w1 softmax(z / T) + w2 softmax(z) + w3 / K."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import calkit
from calkit import Batch, Problem, Shapes
from calkit_plugins.scaling.temperature import Sample, softmax

# No weight is lower, so no probability is 0.
_LEAST = 1e-10


class Ensemble(torch.nn.Module):
    def __init__(self, scaled: torch.nn.Module) -> None:
        super().__init__()
        self.scaled: Any = scaled
        self.log_weights = torch.nn.Parameter(torch.tensor([0, math.log(_LEAST), math.log(_LEAST)]))

    def forward(self, batch: Batch) -> Tensor:
        w1, w2, w3 = self.log_weights.softmax(0)
        probs = torch.addcmul(w3 / batch.logits.shape[1], w1, self.scaled(batch).softmax(1))
        return probs.addcmul_(w2, batch.logits.softmax(1)).log_()


class EnsembleTemperatureScaling(calkit.IterativeCalibrator):
    """A mixture of the temperature-scaled, the original and the uniform distribution.

    The options are those of `ts`, which is fitted first. `loss=brier` is the form that its paper prefers.
    """

    presets: ClassVar = calkit.paper_presets()

    @cached_property
    def _scaling(self) -> calkit.Calibrator:
        return self.registry.calibrator("ts", **self.options)

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return Ensemble(self._scaling.build(shapes))

    def solve(self, module: Ensemble, problem: Problem) -> None:
        self._scaling.solve(module.scaled, problem)
        module.scaled.requires_grad_(False)
        if self.loss == "nll":
            sample = Sample.of(problem)
            likelihoods = _likelihoods(sample, module.scaled.temperature.item())
            weights = _best_weights(likelihoods, sample.row_weights / sample.rows)
            module.log_weights.detach().copy_(torch.from_numpy(np.log(weights)))
        else:
            # In the corner where it is TS, the other two weights have no gradient.
            module.log_weights.detach()[1:] = -3
            super().solve(module, problem)

    @property
    def keeps_predictions(self) -> bool:
        return True


def _likelihoods(sample: Sample, temperature: float) -> NDArray:
    """[3, items]: the probability that each part of the mixture gives to the label."""
    scaled, original = sample.at_labels(lambda z: softmax(z / temperature)), sample.at_labels(softmax)
    return np.stack([scaled, original, np.full_like(scaled, 1 / sample.classes)], dtype=np.float64)


def _best_weights(likelihoods: NDArray, row_shares: NDArray) -> NDArray:
    """The weights of least NLL. With their sum added to it they need no constraint to add up to 1."""
    from scipy.optimize import minimize

    def objective(weights: NDArray) -> tuple[float, NDArray]:
        mixed = weights @ likelihoods
        return weights.sum() - np.log(mixed) @ row_shares, 1 - likelihoods @ (row_shares / mixed)

    settings = {"method": "SLSQP", "bounds": [(_LEAST, 1)] * 3, "tol": 1e-9}
    return minimize(objective, [0.98, 0.01, 0.01], jac=True, **settings).x.clip(_LEAST)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"ets": EnsembleTemperatureScaling}
