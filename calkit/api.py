"""The functions that users call first. They share one registry, made on first use."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch.nn import Module

from calkit.base import Calibrator
from calkit.discovery import load_plugin
from calkit.entries import Entry
from calkit.hooks import Factories
from calkit.registry import Registry
from calkit.saving import load_calibrator

IN_PYTHON = "calkit.register"


@cache
def default_registry() -> Registry:
    return Registry()


def _registry(plugins: Iterable[Any]) -> Registry:
    if not plugins:
        return default_registry()
    registry = Registry(plugins)
    installed = {plugin["name"] for plugin in default_registry().provenance() if plugin["package"]}
    taken = {(entry.kind, entry.name) for entry in registry.entries() if entry.origin not in installed}
    registered = [entry for entry in default_registry().entries() if entry.origin not in installed]
    registry.add_entries(
        [entry for entry in registered if (entry.kind, entry.name) not in taken], replace=True
    )
    return registry


def calibrator(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Calibrator:
    """An unfitted calibrator, by its registered name. `plugins` are loaded for it alone, as by `-p`."""
    return _registry(plugins).calibrator(spec, **options)


def loss(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Module:
    """A loss, by its registered name, as a module that takes logits and labels."""
    return _registry(plugins).loss(spec, **options)


def load(path: str | os.PathLike[str], *, plugins: Iterable[Any] = ()) -> Calibrator:
    """A saved calibrator. Nothing is unpickled, and nothing that the file names is imported."""
    return load_calibrator(path, _registry(plugins))


def register(
    *plugins: Any,
    experts: Factories = {},
    gates: Factories = {},
    calibrators: Factories = {},
    losses: Factories = {},
    replace: bool = False,
) -> None:
    """Adds plugins, or factories by name, for the rest of this process. `replace` overrides others' names."""
    for source in plugins:
        default_registry().add(load_plugin(source), replace=replace)
    kinds = {"expert": experts, "gate": gates, "calibrator": calibrators, "loss": losses}
    entries = [
        Entry(kind, *item, IN_PYTHON) for kind, factories in kinds.items() for item in factories.items()
    ]
    default_registry().add_entries(entries, replace=replace)
