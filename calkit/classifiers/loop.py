"""What the training of node and graph classifiers has in common."""

import math
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from torch import Tensor
from torch.nn import Module

from calkit.classifiers.classifier import Classifier
from calkit.errors import InputError, PluginError
from calkit.nn.training import Schedule, descend
from calkit.utils import checks

EpochCallback = Callable[[int, Any], None]


def checked_split(train: Any, validation: Any, n: int) -> tuple[Tensor, Tensor]:
    train, validation = checks.as_nodes(train, n, "train"), checks.as_nodes(validation, n, "validation")
    checks.require_disjoint(train=train, validation=validation)
    return train, validation


def new_model(classifier: Classifier, built: Any) -> Module:
    """A model that has been trained is frozen, so one that is built once and returned again shows here."""
    if not isinstance(built, Module):
        raise PluginError(f"{classifier.name} must build a torch.nn.Module, not a {type(built).__name__}.")
    if not any(parameter.requires_grad for parameter in built.parameters()):
        raise PluginError(f"{classifier.name} has no weights to train. It must build a new model each time.")
    return built


def checked_logits(output: Any, rows: int, classes: int) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != (rows, classes):
        came = f"the shape {[*output.shape]}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise PluginError(
            f"The model must return logits of the shape {[rows, classes]}, but returned {came}."
        )
    return output


def schedule_of(classifier: Classifier, epochs: int | None, **rules: Any) -> Schedule:
    most = classifier.max_epochs if epochs is None else epochs
    return Schedule(most, classifier.patience, classifier.lr, classifier.weight_decay, **rules)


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
