"""Applies the rules of a plugin's kind to it."""

import re
from collections.abc import Iterable
from typing import Any

from calkit.registry import Registry
from calkit.registry.discovery import plugin_of
from calkit.registry.kinds import Factory
from calkit.registry.options import unwrapped
from calkit.testing import (
    calibrator_rules,
    classifier_rules,
    dataset_rules,
    decision_rules,
    loss_rules,
    mixture_rules,
)
from calkit.testing.rules import ConformanceError, Subject, failures_of

RULES = {
    "expert": mixture_rules.RULES,
    "gate": mixture_rules.GATE_RULES,
    "calibrator": calibrator_rules.RULES,
    "loss": loss_rules.RULES,
    "classifier": classifier_rules.RULES,
    "dataset": dataset_rules.RULES,
    "rule": decision_rules.RULES,
}


def check_expert(expert: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the expert, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "expert", expert, **options)


def check_gate(gate: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the gate, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "gate", gate, **options)


def check_calibrator(calibrator: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the calibrator, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "calibrator", calibrator, **options)


def check_loss(loss: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the loss, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "loss", loss, **options)


def check_classifier(classifier: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the classifier, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "classifier", classifier, **options)


def check_dataset(dataset: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the dataset, a registered SPEC or a factory, keeps every rule."""
    check(Registry(plugins), "dataset", dataset, **options)


def check_rule(rule: str | Factory, /, *, plugins: Iterable[Any] = (), **options: Any) -> None:
    """Raises ConformanceError unless the decision rule, a registered SPEC or a factory, passes each check."""
    check(Registry(plugins), "rule", rule, **options)


def check(registry: Registry, kind: str, what: str | Factory, /, **options: Any) -> None:
    spec = what if isinstance(what, str) else _added(registry, kind, what)
    if failures := failures_of(Subject(registry, *registry.prepare(kind, spec, **options)), RULES[kind]):
        raise ConformanceError(failures) from failures[0].error


def _added(registry: Registry, kind: str, factory: Factory) -> str:
    """Registers the factory under a name that hides none which it may itself ask for."""
    named = unwrapped(factory)
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
    while name in [entry.name for entry in registry.entries(kind)]:
        name += "_"
    registry.add(plugin_of(getattr(named, "__module__", name), {kind: {name: factory}}))
    return name
