"""Calibrators that are fitted by gradient descent."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.problem import Problem
from calkit.errors import InputError
from calkit.nn.batch import Batch
from calkit.nn.training import Schedule, descend
from calkit.ops.replay import each_pass, is_replayable
from calkit.registry.options import Count, NonNegative, Positive
from calkit.task import Task


class IterativeCalibrator(Calibrator):
    """Supplies `solve`: Adam on two thirds of the calibration nodes, stopped on the other third.

    The starting weights are kept unless trained ones beat them there by more than chance. Under a paper
    preset it trains on all calibration nodes and stops on the classifier's training nodes.
    """

    max_epochs: Count = 1000
    patience: Count | None = 50
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0
    loss: str = "nll"

    def validate(self) -> None:
        self.registry.prepare("loss", self.loss)

    def start(self, module: Any, problem: Problem) -> None:
        """Sets the weights that training starts from."""

    def regulariser(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """A term to add to the loss, from the calibrated logits of the training pass."""

    def solve(self, module: Any, problem: Problem) -> None:
        self.start(module, problem)
        if self.needs_graph and not self.released:
            problem = problem.without_copies()
        training, stopping = Batch.pair(problem.context, *self._split(problem))
        labels, held_out = training.take(problem.labels), stopping.take(problem.labels)
        classes = problem.context.logits.shape[1]
        loss = self.registry.loss_for(self.loss, Task(), problem.labels[problem.calibration], classes)
        fitting_loss, stopping_loss = (self._weighted(loss, problem, b.rows) for b in (training, stopping))
        tracked: dict[str, list[Tensor]] = defaultdict(list)

        def objective() -> Tensor:
            logits = module(training)
            terms = [*training.penalties, self.regulariser(logits, labels)]
            training.penalties.clear()
            return sum((term for term in terms if isinstance(term, Tensor)), fitting_loss(logits, labels))

        def criterion() -> Tensor:
            logits = module(stopping)
            stopping.penalties.clear()
            for name, value in stopping.tracked.items():
                each_pass(_keep, tracked[name], value)
            return stopping_loss(logits, held_out)

        values = descend(
            module,
            objective,
            criterion,
            self._schedule(stopping.size, is_replayable(module) and is_replayable(loss)),
        )
        problem.history.update(
            {name: torch.stack(rows[-len(values) :]).cpu() for name, rows in tracked.items()}
        )
        problem.history["stopping"] = torch.tensor(values)

    def _weighted(self, loss: Module, problem: Problem, rows: Any) -> Callable[[Tensor, Tensor], Tensor]:
        weights = problem.weights_at(rows)
        # The classifier's training nodes, on which the released code stops, have no weights.
        if weights is None or (weights == weights[0]).all():
            return loss
        if "weights" in inspect.signature(loss.forward).parameters:
            return partial(loss, weights=weights)
        if problem.user_weighted:
            raise InputError(f"The loss {self.loss} cannot take weights: its forward has no such parameter.")
        return loss

    def _split(self, problem: Problem) -> tuple[Tensor, Tensor]:
        nodes = problem.calibration
        if self.released or len(nodes) < 3:
            return nodes, problem.train if self.released and len(problem.train) else nodes
        held = (torch.randperm(len(nodes)) < len(nodes) // 3).to(nodes.device)
        return nodes[~held], nodes[held]

    def _schedule(self, held_out: int, replay: bool) -> Schedule:
        limits = (self.max_epochs, self.patience, self.lr, self.weight_decay)
        if self.released:
            return Schedule(*limits, ties_improve=True, replay=replay)
        # The best of many epochs gains a few nats in all by luck, and the fewer the nodes, the more it costs
        # to believe them: this asks for 5 nats of 100 nodes, and for 1 of 500.
        return Schedule(*limits, tolerance=1e-5, least_gain=500 / held_out**2, replay=replay)


def _keep(rows: list[Tensor], value: Tensor) -> None:
    rows.append(value.clone())
