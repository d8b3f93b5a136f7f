"""The functions that users call first. They share one registry, made on first use."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from torch.nn import Module

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.file_format import load_calibrator
from calkit.registry import Registry
from calkit.registry.catalog import REGISTERED
from calkit.registry.discovery import load_plugin, plugin_of
from calkit.registry.kinds import Factory


@cache
def default_registry() -> Registry:
    return Registry()


def _registry(plugins: Iterable[Any]) -> Registry:
    return Registry(plugins) if plugins else default_registry()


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
    experts: Mapping[str, Factory] = {},
    gates: Mapping[str, Factory] = {},
    calibrators: Mapping[str, Factory] = {},
    losses: Mapping[str, Factory] = {},
    replace: bool = False,
) -> None:
    """Adds plugins, or factories by name, for the rest of this process. `replace` overrides others' names."""
    kinds = {"expert": experts, "gate": gates, "calibrator": calibrators, "loss": losses}
    added = [load_plugin(source) for source in plugins]
    if any(kinds.values()) or not added:
        added.append(plugin_of("calkit.register", kinds))
    added = [dataclasses.replace(plugin, replaces=replace) for plugin in added]
    trial = Registry()
    for plugin in added:
        trial.add(plugin, again=True)
    REGISTERED.extend(added)
    default_registry.cache_clear()
