"""The rules for experts and gates."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from calkit.nn.batch import Batch
from calkit.ops.replay import is_replayable
from calkit.testing import samples
from calkit.testing.parts import Part, part_of
from calkit.testing.probes import (
    gradients_of,
    require_close,
    require_finite,
    require_gradients,
    require_no_late_state,
    require_same_replayed,
    trainable,
)
from calkit.testing.rules import CPU, Rules, Subject
from calkit.testing.samples import CLASSES, NODES, Sample, ordinary
from calkit.utils.torch_state import seeded

RULES = Rules()
ROWS, OTHER_ROWS = torch.arange(60, NODES, 9), torch.arange(61, NODES, 14)


def _everywhere(part: Part, sample: Sample) -> Tensor:
    with torch.no_grad():
        return part.eval()(Batch(sample.context(), once=True))


def _in_training(part: Part, sample: Sample) -> Tensor:
    return part.train()(Batch(sample.context(), ROWS))


def _require_finite_on(subject: Subject, sample: Sample) -> None:
    part = part_of(subject, sample)
    require_finite(_everywhere(part, sample), "Its output")
    output = part.train()(Batch(sample.context()))
    for weight, gradient in gradients_of(output, trainable(part.inner)).items():
        require_finite(gradient, f"The gradient of {weight}")


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    sample = ordinary()
    part_of(subject, sample).raw(Batch(sample.context()))


@RULES.add(
    "shapes",
    "Return float32 [rows, shapes.outputs], or a LastHop whose weight is [width, shapes.outputs], as a "
    "Linear layer's weight.T is. FirstHop's rows are batch.sources, so it needs a LastHop after it.",
)
def _shapes(subject: Subject) -> None:
    for outputs, count in (1, 4), (CLASSES, 4), (1, 1):
        sample = ordinary()
        part = part_of(subject, sample, outputs, count)
        _everywhere(part, sample)
        _in_training(part, sample)


@RULES.add(
    "same on any rows",
    "Take statistics over batch.context.logits, not over batch.logits, which has only the batch's rows, and "
    "give batch.shared nothing that depends on them.",
)
def _same_on_any_rows(subject: Subject) -> None:
    sample = ordinary()
    part = part_of(subject, sample)
    whole = _everywhere(part, sample)
    if torch.equal(whole, _everywhere(part, sample)):  # otherwise "repeatable" fails, and says why
        for batch in reversed(Batch.pair(sample.context(), ROWS, OTHER_ROWS)):
            require_close(
                part(batch), batch.take(whole), "A node's output depends on the batch that it is in"
            )


samples.add_rules_for_odd_inputs(RULES, _require_finite_on)


@RULES.add("gradients")
def _gradients(subject: Subject) -> None:
    sample = ordinary()
    part = part_of(subject, sample)
    require_gradients(part.inner, lambda: _in_training(part, sample))


@RULES.add("no late parameters")
def _no_late_parameters(subject: Subject) -> None:
    sample = ordinary()
    part = part_of(subject, sample)
    require_no_late_state(part.inner, lambda: (_in_training(part, sample), _everywhere(part, sample)))


@RULES.add("inputs untouched")
def _inputs_untouched(subject: Subject) -> None:
    sample = ordinary()
    part = part_of(subject, sample)
    _everywhere(part, sample)
    _in_training(part, sample)
    samples.require_untouched(sample)
    batch, outputs = Batch(sample.context()), []
    for each in batch, batch, Batch(ordinary().context()):
        with seeded(1, CPU):
            outputs.append(part.eval()(each))
    if torch.equal(outputs[0], outputs[2]):  # otherwise "repeatable" fails, and says why
        require_close(outputs[0], outputs[1], "It changes a cached input: a second pass on it differs")


@RULES.add("repeatable")
def _repeatable(subject: Subject) -> None:
    part = part_of(subject, ordinary())
    require_close(_everywhere(part, ordinary()), _everywhere(part, ordinary()), "Two evaluations differ")
    passes = []
    for _ in range(2):
        with seeded(1, CPU):
            passes.append(_in_training(part_of(subject, ordinary()), ordinary()))
    require_close(passes[0], passes[1], "Two training passes with one seed differ")


@RULES.add(
    "no label leak",
    "context.known has the labels of the nodes being fitted. Read only those of context.train, or leave out "
    "each node's own; a self loop or a second hop brings it back.",
)
def _no_label_leak(subject: Subject) -> None:
    part, outputs = part_of(subject, ordinary()), []
    for node in ROWS[:6]:
        for shift in range(2):
            sample = ordinary()
            sample.labels[node] = (sample.labels[node] + shift) % CLASSES
            with seeded(1, CPU):
                outputs.append(_everywhere(part, sample)[node])
        require_close(outputs[-1], outputs[-2], "The output at a calibration node changes with its own label")


@RULES.add("replayable")
def _replayable(subject: Subject) -> None:
    def make() -> tuple[Part, Callable[[], Tensor]]:
        part, batch = part_of(subject, ordinary()), Batch(ordinary().context(), ROWS)
        if subject.entry.kind == "gate":  # calling its part would read the indices, to check them
            return part, lambda: (routing := part.raw(batch))[1].square().mean() + routing[2]
        return part, lambda: part(batch).square().mean()

    if is_replayable(make()[0].inner):
        require_same_replayed(make)


@RULES.add("save and load")
def _save_and_load(subject: Subject) -> None:
    used, loaded = part_of(subject, ordinary()), part_of(subject, ordinary(), adapt=False)
    _in_training(used, ordinary())
    loaded.inner.load_state_dict(used.inner.state_dict())
    samples.require_same_after_loading(_everywhere, used, loaded)


_GATE_SHAPES = (
    "Return int64 indices [rows, k] below `count`, which can be 1, float32 weights [rows, k] "
    "and a scalar loss."
)
GATE_RULES = [replace(rule, fix=_GATE_SHAPES) if rule.name == "shapes" else rule for rule in RULES]
