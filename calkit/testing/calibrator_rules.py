"""The rules for calibrators."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples
from calkit.calibration.iterative import IterativeCalibrator
from calkit.calibration.loading import load_calibrator
from calkit.calibration.problem import Problem
from calkit.errors import InputError
from calkit.nn.context import Shapes
from calkit.ops.replay import is_replayable
from calkit.task import Task
from calkit.testing import samples
from calkit.testing.probes import (
    require,
    require_close,
    require_finite,
    require_gradients,
    require_no_late_state,
    require_same_replayed,
)
from calkit.testing.rules import CPU, Rules, Subject
from calkit.testing.samples import CLASSES, NODES, TEST, Sample, ordinary
from calkit.utils.torch_state import seeded

RULES = Rules()
# Loading builds with the seed 0, so fitting with it would hide random weights that were never saved.
OPTIONS = {"max_epochs": 15, "seed": 1}


def _made(subject: Subject) -> Calibrator:
    offered = {name: value for name, value in OPTIONS.items() if name in subject.entry.options}
    return subject.registry.calibrator(subject.entry.name, **offered | subject.options)


def _fitted(subject: Subject, sample: Sample) -> Calibrator:
    return _made(subject).fit(sample.graph, sample.logits, sample.labels, **sample.nodes)


def _probs(model: Calibrator, sample: Sample) -> Tensor:
    context = sample.context()
    return model.predict_proba(sample.graph, sample.logits, train=context.train, known=context.known)


def _calibrated(subject: Subject, sample: Sample) -> Tensor:
    return _probs(_fitted(subject, sample), sample)


def _require_finite_on(subject: Subject, sample: Sample) -> None:
    require_finite(_calibrated(subject, sample), "Its output")


def _untrained(model: Calibrator) -> tuple[Module, Problem]:
    sample = ordinary()
    examples = Examples.of(
        Task(), sample.graph, sample.logits, None, sample.labels, **sample.nodes, weights=None
    )
    (problem,) = examples.problems()
    module = model.build(Shapes.of(sample.graph, CLASSES))
    problem.context.adapt(module)
    if isinstance(model, IterativeCalibrator):
        model.start(module, problem)
    return module.train(), problem


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    _fitted(subject, ordinary())


@RULES.add("shapes", "The module returns calibrated logits of the shape [rows, shapes.classes].")
def _shapes(subject: Subject) -> None:
    probs = _calibrated(subject, ordinary())
    require(probs.shape == (NODES, CLASSES), f"predict_proba returns the shape {list(probs.shape)}.")
    require_close(probs.sum(1), torch.ones(NODES), "The probabilities' sums differ from 1")


samples.add_rules_for_odd_inputs(RULES, _require_finite_on)


@RULES.add("gradients")
def _gradients(subject: Subject) -> None:
    if isinstance(model := _made(subject), IterativeCalibrator):
        module, problem = _untrained(model)

        def output() -> Tensor:
            batch = problem.batch(problem.calibration)
            return module(batch).log_softmax(1) + sum(batch.penalties)

        require_gradients(module, output)


@RULES.add("no late parameters")
def _no_late_parameters(subject: Subject) -> None:
    module, problem = _untrained(model := _made(subject))

    def solve() -> None:
        with suppress(InputError):  # the loop has its own complaint about late parameters
            model.solve(module, problem)

    require_no_late_state(module, solve)


@RULES.add("inputs untouched")
def _inputs_untouched(subject: Subject) -> None:
    _calibrated(subject, sample := ordinary())
    samples.require_untouched(sample)


@RULES.add("repeatable")
def _repeatable(subject: Subject) -> None:
    model = _fitted(subject, ordinary())
    first = _probs(model, ordinary())
    require_close(first, _probs(model, ordinary()), "Two calls of predict_proba differ")
    require_close(first, _calibrated(subject, ordinary()), "Two fits with one seed differ")


@RULES.add("no label leak", "Leave `fit` as it is, and read labels from problem.labels alone.")
def _no_label_leak(subject: Subject) -> None:
    def calibrated(shift: int) -> Tensor:
        sample = ordinary()
        sample.labels[TEST] = (sample.labels[TEST] + shift) % CLASSES
        with seeded(1, CPU):
            return _calibrated(subject, sample)

    if torch.equal(first := calibrated(0), calibrated(0)):  # otherwise "repeatable" fails, and says why
        require_close(first, calibrated(1), "The probabilities change with the labels of test nodes")


@RULES.add(
    "predictions kept",
    "Scale all of a node's logits by one positive number, or set keeps_predictions to False.",
)
def _predictions_kept(subject: Subject) -> None:
    if _made(subject).keeps_predictions:
        changed = int((_calibrated(subject, ordinary()).argmax(1) != ordinary().logits.argmax(1)).sum())
        require(not changed, f"It claims to keep predictions, but changed {changed} of {NODES}.")


@RULES.add("tasks", "If it reads the graph, set needs_graph = True; or else list in `tasks` what it serves.")
def _tasks(subject: Subject) -> None:
    model, sample = _made(subject), ordinary()
    targets = {"graph": sample.labels, "multilabel": torch.eye(CLASSES)[sample.labels]}
    for task in [task for task in targets if task in model.tasks]:
        model.fit(None, sample.logits, targets[task], **sample.nodes, multilabel=task == "multilabel")
        model.predict_proba(None, sample.logits)


@RULES.add("replayable")
def _replayable(subject: Subject) -> None:
    def make() -> tuple[Module, Callable[[], Tensor]]:
        module, problem = _untrained(_made(subject))
        batch = problem.batch(problem.calibration)
        return module, lambda: cross_entropy(module(batch), batch.take(problem.labels))

    if is_replayable(make()[0]):
        require_same_replayed(make)


@RULES.add("save and load")
def _save_and_load(subject: Subject) -> None:
    model = _fitted(subject, ordinary())
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.safetensors"))
        loaded = load_calibrator(path, subject.registry)
    samples.require_same_after_loading(_probs, model, loaded)
