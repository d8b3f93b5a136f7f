"""Calibrators that are fitted by gradient descent."""

from typing import Any

import torch
from torch import Tensor

from calkit import spill
from calkit.calibration import sampling
from calkit.calibration.calibrator import GAIN, MOVED, Calibrator
from calkit.calibration.descent import Descent
from calkit.calibration.problem import Problem
from calkit.nn.batch import Batch
from calkit.nn.training import Schedule
from calkit.ops.replay import is_replayable
from calkit.registry.options import Count, NonNegative, Positive
from calkit.task import Task


class IterativeCalibrator(Calibrator):
    """Supplies `solve`: Adam on all calibration nodes, from the weights that `start` sets.

    Cross-validation chooses the number of epochs, and how far the result is drawn back towards the start.
    Under a paper preset it stops on the classifier's training nodes instead.
    In a job that spills, a module that states its `hops` is trained around a sample of the calibration nodes.
    """

    max_epochs: Count = 1000
    patience: Count | None = 50
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0
    loss: str = "nll"

    def validate(self) -> None:
        self.registry.prepare("loss", self.loss)

    def start(self, module: Any, problem: Problem) -> dict[str, float] | None:
        """Sets the weights that training starts from. If it fits experts, it returns their gains by name."""

    def regulariser(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """A term to add to the loss, from the calibrated logits of the training pass."""

    def solve(self, module: Any, problem: Problem) -> None:
        gains = self.start(module, problem)
        if self.released:
            self._descent(module, problem).as_released()
            return
        batch = Batch(problem.context, problem.calibration, once=True)
        origin = self._origin(module.eval(), batch)
        distinct = problem.without_copies() if self.needs_graph else problem
        hops = getattr(module, "hops", None) if self.needs_graph and spill.current() else None
        if hops is not None and len(distinct.calibration) > sampling.SAMPLE:
            distinct = sampling.around_a_sample(distinct, module, hops)
        gains = (gains if isinstance(gains, dict) else {}) | self._descent(module, distinct).cross_validated()
        moved = (_probs(module, batch) - origin).abs().sum(1).mean() / 2
        problem.history[MOVED] = moved.reshape(1).cpu()
        problem.history.update({GAIN + name: torch.tensor([gain]) for name, gain in gains.items()})

    def _origin(self, module: Any, batch: Batch) -> Tensor:
        """The probabilities from which `moved` is measured."""
        return _probs(module, batch)

    def _descent(self, module: Any, problem: Problem) -> Descent:
        classes = problem.context.logits.shape[1]
        loss = self.registry.loss_for(self.loss, Task(), problem.labels[problem.calibration], classes)
        replay = is_replayable(module) and is_replayable(loss)
        schedule = Schedule(self.max_epochs, self.patience, self.lr, self.weight_decay, replay=replay)
        return Descent(module, problem, loss, self.loss, self.regulariser, schedule)


@torch.no_grad()
def _probs(module: Any, batch: Batch) -> Tensor:
    return module.eval()(batch).softmax(1)
