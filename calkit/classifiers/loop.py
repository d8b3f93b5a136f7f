"""What the training of node and graph classifiers has in common."""

import math
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from torch import Tensor
from torch.nn import Module

from calkit.errors import InputError
from calkit.nn.training import Schedule, descend
from calkit.utils import checks

EpochCallback = Callable[[int, Any], None]


def checked_split(train: Any, validation: Any, n: int) -> tuple[Tensor, Tensor]:
    train, validation = checks.as_nodes(train, n, "train"), checks.as_nodes(validation, n, "validation")
    checks.require_disjoint(train=train, validation=validation)
    return train, validation


def trained[Model: Module](
    model: Model,
    objective: Callable[..., Tensor],
    validation_error: Callable[[], Tensor],
    schedule: Schedule,
    on_epoch: EpochCallback | None,
    minibatches: Callable[[], Iterable[Any]] | None = None,
) -> Model:
    """`model` after `descend`, frozen. `validation_error()` is NaN once training has diverged."""
    if schedule.max_epochs < 1:
        raise InputError(f"epochs must be at least 1, but it is {schedule.max_epochs}.")
    epochs = count()

    def stopping() -> Tensor:
        if on_epoch is not None:
            on_epoch(next(epochs), model)
        return validation_error()

    if not math.isfinite(descend(model, objective, stopping, schedule, minibatches)[-1]):
        raise InputError("Training diverged: the logits are not finite. Check the loss and the features.")
    return model.requires_grad_(False)
