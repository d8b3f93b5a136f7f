"""Temperature scaling (Guo et al., ICML 2017): z' = z / T."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, Problem, Shapes
from calkit_plugins.scaling.temperature import Sample, fit_temperature


class Temperature(torch.nn.Module):
    replayable = True

    def __init__(self) -> None:
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch: Batch) -> Tensor:
        return batch.logits / self.temperature


class TemperatureScaling(calkit.IterativeCalibrator):
    """One temperature for all items, solved exactly.

    The options of gradient descent count only under a paper preset, or with a `loss` other than nll.
    """

    presets: ClassVar = calkit.paper_presets()

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return Temperature()

    def solve(self, module: Temperature, problem: Problem) -> None:
        if self.released:
            super().solve(module, problem)
            return
        exact = fit_temperature(Sample.of(problem))
        if self.loss != "nll":
            # From the NLL's optimum, in units of it, one learning rate suits logits of any size.
            super().solve(module, replace(problem, context=Context(None, problem.context.logits / exact)))
        module.temperature.detach().mul_(exact)

    @property
    def keeps_predictions(self) -> bool:
        return True

    @property
    def temperature(self) -> float | list[float]:
        """The fitted T; for a multi-label task, one for each label."""
        if self.multilabel:
            return [module.temperature.item() for module in self.module]
        return self.module.temperature.item()


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"ts": TemperatureScaling}
