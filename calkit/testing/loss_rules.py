"""The rules for losses."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from calkit.ops.replay import is_replayable
from calkit.task import Task
from calkit.testing import samples
from calkit.testing.probes import (
    gradients_of,
    require,
    require_close,
    require_finite,
    require_same_replayed,
    trainable,
)
from calkit.testing.rules import Rules, Subject
from calkit.testing.samples import CLASSES, ordinary

RULES = Rules()


def _made(subject: Subject, labels: Tensor | None = None) -> Module:
    labels = ordinary().labels if labels is None else labels
    return subject.registry.loss_for(
        subject.entry.name, Task.of(labels.ndim == 2), labels, CLASSES, **subject.options
    )


def _gradient(loss: Module, logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.clone().requires_grad_()
    return gradients_of(loss(logits.clone(), labels), {"logits": logits})["logits"]


def _value(loss: Module) -> Tensor:
    sample = ordinary()
    return loss(sample.logits, sample.labels)


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    _value(_made(subject))


@RULES.add("shapes", "Return the mean over the items, as a tensor without axes.")
def _shapes(subject: Subject) -> None:
    value = _value(_made(subject))
    came = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    require(isinstance(value, Tensor) and not value.ndim, f"It returns {came}.")


@RULES.add("finite")
def _finite(subject: Subject) -> None:
    loss, sample = _made(subject), samples.with_extreme_logits()
    require_finite(loss(sample.logits.clone(), sample.labels), "On equal and extreme logits, its value")
    require_finite(_gradient(loss, sample.logits, sample.labels), "On equal and extreme logits, its gradient")


@RULES.add("gradients", "Keep detach, argmax, item and NumPy off the path from the logits.")
def _gradients(subject: Subject) -> None:
    sample = ordinary()
    require(_gradient(_made(subject), sample.logits, sample.labels).any(), "No gradient reaches the logits.")


@RULES.add("lower is better", "A loss is minimised, so check its sign.")
def _lower_is_better(subject: Subject) -> None:
    loss, labels = _made(subject), ordinary().labels
    right, wrong = (
        loss(2 * torch.eye(CLASSES)[(labels + s) % CLASSES], labels.clone()).mean() for s in (0, 1)
    )
    require(right <= wrong, f"Right answers cost {right:.3g}, and wrong ones {wrong:.3g}.")


@RULES.add("no parameters", "Nothing trains or saves a loss's weights. Make them options or buffers.")
def _no_parameters(subject: Subject) -> None:
    _value(loss := _made(subject))
    require(not trainable(loss), f"It has the parameters {', '.join(trainable(loss))}.")


@RULES.add("inputs untouched")
def _inputs_untouched(subject: Subject) -> None:
    sample = ordinary()
    _made(subject)(sample.logits, sample.labels)
    samples.require_untouched(sample)


@RULES.add("repeatable", "Early stopping compares its values, so use no noise and no state.")
def _repeatable(subject: Subject) -> None:
    loss = _made(subject)
    require_close(_value(loss), _value(loss), "Two calls differ")


@RULES.add(
    "missing labels", "A multi-label task marks them with -1. calkit.nn.LabelledBatch leaves them out."
)
def _missing_labels(subject: Subject) -> None:
    if "multilabel" in subject.entry.options:
        sample = ordinary()
        labels = torch.eye(CLASSES, dtype=torch.int64)[sample.labels]
        labels[::3, 1] = -1
        gradient = _gradient(_made(subject, labels), sample.logits, labels)
        require(not gradient[labels < 0].any(), "A missing label has a gradient.")


@RULES.add("replayable")
def _replayable(subject: Subject) -> None:
    def make() -> tuple[Module, Callable[[], Tensor]]:
        loss, sample = _made(subject), ordinary()
        logits = torch.nn.ParameterList([sample.logits])
        return logits, lambda: loss(logits[0], sample.labels)

    if is_replayable(_made(subject)):
        require_same_replayed(make)
