"""The functions that users call first. They share one registry, made on first use."""

import os
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples
from calkit.graph import Graph
from calkit.registry import registry_with
from calkit.rules.rule import Rule
from calkit.serving import preparing
from calkit.task import Task
from calkit.utils import frames


def calibrator(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Calibrator:
    """An unfitted calibrator, by its registered name. `plugins` are loaded for it alone, as by `-p`."""
    return registry_with(plugins).calibrator(spec, **options)


def rule(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Rule:
    """An unfitted rule for decisions with a guarantee: "sets", "abstain", "flag" or a plugin's."""
    return registry_with(plugins).create("rule", spec, given=options)


def loss(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Module:
    """A loss, by its registered name, as a module that takes logits and labels."""
    return registry_with(plugins).loss(spec, **options)


def load(path: str | os.PathLike[str], *, plugins: Iterable[Any] = ()) -> Any:
    """A saved calibrator, rule or scorer. Nothing is unpickled, nor imported because the file names it."""
    return preparing.load(path, registry_with(plugins))


def cross_validate(
    calibrator: str | Calibrator,
    graph: Graph | None,
    logits: Any = None,
    labels: Any = None,
    *,
    calibration: Any,
    train: Any = None,
    probs: Any = None,
    weights: Any = None,
    groups: Any = None,
    multilabel: bool = False,
    pairs: Any = None,
    plugins: Iterable[Any] = (),
) -> dict[str, Any]:
    """Whether a calibrator helps on nodes that it has not seen. If it is an object, it stays as it is.

    The other arguments are `fit`'s and `evaluate`'s. The result has the scores "before" and "after", their
    "intervals" and a "verdict"; docs/calibrators.md lists all its keys.
    """
    from calkit.calibration.cross_validation import hold_out
    from calkit.calibration.verdict import judge

    model = (
        calibrator if isinstance(calibrator, Calibrator) else registry_with(plugins).calibrator(calibrator)
    )
    task = Task.of(multilabel)
    examples = Examples.of(task, graph, logits, probs, labels, calibration, train, weights, pairs)
    (groups,) = frames.aligned(logits if probs is None else probs, groups=groups)
    return judge(model, hold_out(model, examples), groups)
