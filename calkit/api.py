"""The functions that users call first. They share one registry, made on first use."""

import os
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.loading import load_calibrator
from calkit.registry import registry_with


def calibrator(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Calibrator:
    """An unfitted calibrator, by its registered name. `plugins` are loaded for it alone, as by `-p`."""
    return registry_with(plugins).calibrator(spec, **options)


def loss(spec: str, /, *, plugins: Iterable[Any] = (), **options: Any) -> Module:
    """A loss, by its registered name, as a module that takes logits and labels."""
    return registry_with(plugins).loss(spec, **options)


def load(path: str | os.PathLike[str], *, plugins: Iterable[Any] = ()) -> Calibrator:
    """A saved calibrator. Nothing is unpickled, and nothing that the file names is imported."""
    return load_calibrator(path, registry_with(plugins))
