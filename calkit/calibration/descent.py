"""The two ways to fit a module by gradient descent: as the released code does, and by cross-validation."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.calibration.folds import FOLDS, Folds, load_state, shrunk, state_of
from calkit.calibration.problem import Problem
from calkit.errors import InputError
from calkit.nn.batch import Batch
from calkit.nn.mixture import Mixture
from calkit.nn.training import Schedule, descend, require_no_late_parameters, trained_parameters
from calkit.ops.replay import each_pass

_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the way from the start to the trained weights
_LUCK = 1.0  # the loss, summed over held-out nodes, that the best epoch and share gain by chance
_TOLERANCE = 1e-5  # a smaller fall of the held-out loss is no progress

Tracked = defaultdict[str, list[Tensor]]


@dataclass
class Descent:
    module: Module
    problem: Problem
    loss: Module
    loss_name: str
    regulariser: Callable[[Tensor, Tensor], Tensor | None]
    schedule: Schedule

    def as_released(self) -> None:
        """Trains on the calibration nodes, and stops on the classifier's training nodes."""
        nodes, train = self.problem.calibration, self.problem.train
        batches = Batch.pair(self.problem.context, nodes, train if len(train) else nodes)
        values, tracked = self._train(*batches, replace(self.schedule, ties_improve=True))
        self._write_history(values, tracked)

    def cross_validated(self) -> dict[str, float]:
        """Held-out nodes choose the number of epochs and the share of the way to go; then all nodes train.

        Returns each expert's gain.
        """
        module, nodes = self.module, self.problem.calibration
        if len(nodes) < FOLDS or not trained_parameters(module):
            return {}
        folds = Folds(module, self.problem.context, nodes)
        held_out_loss = self._loss_at(folds.held_out_rows)
        values = self._train_folds(folds, held_out_loss)

        @torch.no_grad()
        def loss_at_share(share: float) -> float:
            change = partial(shrunk, module, folds.start, share=share)
            return _number(held_out_loss(folds.held_out_logits(change)))

        at_start = loss_at_share(0)
        share = self._trusted_share(loss_at_share, at_start, folds.held_out_rows)
        gains = _expert_gains(module, partial(loss_at_share, share) if share else None, at_start)
        best_epoch = int(torch.tensor(values).nan_to_num(math.inf).argmin()) + 1
        tracked = self._refit(folds, best_epoch, share) if share else None
        self._write_history(values, self._tracked_now(folds.whole[1]) if tracked is None else tracked)
        return dict.fromkeys(gains, 0.0) if tracked is None else gains

    def _train_folds(self, folds: Folds, held_out_loss: Callable[[Tensor], Tensor]) -> list[float]:
        objectives = [self._objective_at(batch) for batch in folds.training_batches]
        parameters = trained_parameters(self.module)

        def objective() -> Tensor:
            first, *rest = (
                each(logits) for each, logits in zip(objectives, folds.training_logits(), strict=True)
            )
            return sum(rest, first)

        schedule = replace(self.schedule, tolerance=_TOLERANCE)
        values = descend(folds, objective, lambda: held_out_loss(folds.held_out_logits()), schedule)
        require_no_late_parameters(self.module, parameters)
        return values

    def _trusted_share(self, loss_at_share: Callable[[float], float], at_start: float, rows: Tensor) -> float:
        """The best share, less the part of its gain that luck explains, as in James-Stein estimation."""
        least, share = min((loss_at_share(share), share) for share in _SHARES)
        weights = self.problem.weights_at(rows)
        count = len(rows) if weights is None else float(weights.sum() ** 2 / weights.square().sum())
        gain = count * (at_start - least)
        return share * (1 - _LUCK / gain) if gain > _LUCK else 0.0

    def _refit(self, folds: Folds, epochs: int, share: float) -> Tracked | None:
        """Trains on all nodes. If that went astray, it puts the start back and returns None."""
        module, (training, judging) = self.module, folds.whole
        loss = self._loss_at(self.problem.calibration)
        with torch.no_grad():
            before = _number(loss(module.eval()(judging)))
        folds.area.reused.clear()
        schedule = replace(self.schedule, max_epochs=epochs, patience=None, restore=False)
        _, tracked = self._train(training, judging, schedule)
        load_state(module, shrunk(module, folds.start, state_of(module), share))
        with torch.no_grad():
            if _number(loss(module(judging))) < before:
                return tracked
        load_state(module, folds.start)
        return None

    def _train(self, training: Batch, stopping: Batch, schedule: Schedule) -> tuple[list[float], Tracked]:
        module, tracked = self.module, Tracked(list)
        objective, stopping_loss = self._objective_at(training), self._loss_at(stopping.rows)

        def criterion() -> Tensor:
            logits = module(stopping)
            stopping.penalties.clear()
            for name, value in stopping.tracked.items():
                each_pass(_keep, tracked[name], value)
            return stopping_loss(logits)

        return descend(module, lambda: objective(module(training)), criterion, schedule), tracked

    @torch.no_grad()
    def _tracked_now(self, batch: Batch) -> Tracked:
        self.module.eval()(batch)
        return Tracked(list, {name: [value] for name, value in batch.tracked.items()})

    def _write_history(self, values: list[float], tracked: Tracked) -> None:
        """Where training on all nodes ended sooner than the folds' did, the last row repeats."""
        for name, rows in tracked.items():
            self.problem.history[name] = torch.stack(rows + rows[-1:] * (len(values) - len(rows))).cpu()
        self.problem.history["stopping"] = torch.tensor(values)

    def _objective_at(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        loss, labels = self._loss_at(batch.rows), batch.take(self.problem.labels)
        regulariser = self.regulariser  # in the closure, where the check before a replay finds its state

        def objective(logits: Tensor) -> Tensor:
            terms = [*batch.penalties, regulariser(logits, labels)]
            batch.penalties.clear()
            return sum((term for term in terms if isinstance(term, Tensor)), loss(logits))

        return objective

    def _loss_at(self, rows: Any) -> Callable[[Tensor], Tensor]:
        loss, labels, weights = self.loss, self.problem.labels[rows], self.problem.weights_at(rows)
        # The classifier's training nodes, on which the released code stops, have no weights.
        if weights is not None and (weights != weights[0]).any():
            if "weights" in inspect.signature(loss.forward).parameters:
                return lambda logits: loss(logits, labels, weights=weights)
            if self.problem.user_weighted:
                raise InputError(
                    f"The loss {self.loss_name} cannot take weights: its forward has no such parameter."
                )
        return lambda logits: loss(logits, labels)


def _expert_gains(module: Module, loss: Callable[[], float] | None, at_start: float) -> dict[str, float]:
    """The rise in `loss()` without each expert; None stands for a mixture that is not used.

    Experts may merely cancel one another, so the loss without one counts as no more than that at the start.
    """
    mixtures = [part for part in module.modules() if isinstance(part, Mixture)]
    owners = {name: mixture for mixture in mixtures for name in mixture.expert_names}
    if loss is None or not owners:
        return dict.fromkeys(owners, 0.0)
    gains, with_all = {}, loss()
    for name, mixture in owners.items():
        with mixture.without(name):
            gains[name] = min(loss(), at_start) - with_all
    return gains


def _number(loss: Tensor) -> float:
    return loss.nan_to_num(math.inf, math.inf).item()


def _keep(rows: list[Tensor], value: Tensor) -> None:
    rows.append(value.clone())
