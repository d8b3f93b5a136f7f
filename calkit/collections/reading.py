"""What the readers share: optional packages, and text files of bare numbers."""

import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calkit.errors import InputError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This dataset needs {module}: install calkit with its `{extra}` extra.") from error


def read_columns(path: Path, **options: Any) -> NDArray:
    """A [rows, columns] array, read by `numpy.loadtxt` with `options`."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return np.loadtxt(path, encoding="utf-8-sig", ndmin=2, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
