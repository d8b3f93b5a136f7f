"""Whether some objects, or the variables that their code names, have changed outside tensors."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch import Tensor
from torch.nn import Module

# Their code and their objects, other than modules, keep nothing that changes what a pass computes.
_LIBRARIES = frozenset({"calkit", "torch", "numpy", "scipy", "msgspec", *sys.stdlib_module_names})
_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_CONTAINERS = (dict, list, tuple, set, deque)


class PythonState:
    """A picture of all that can be reached from `roots`, and of Python's and NumPy's global generators."""

    def __init__(self, roots: Any) -> None:
        self._roots, self._logs = (roots, random.random, np.random.random), set[int]()
        self._before = _picture(self._roots)

    def allow_logs(self, function: Any) -> None:
        """The lists that `function` reaches may grow, since a replay calls it too."""
        self._logs.update(key for key, (each, _) in _picture(function).items() if isinstance(each, list))

    def has_changed(self) -> bool:
        after = _picture(self._roots)
        return any(
            key not in self._logs and after.get(key, (None, None))[1] != summary
            for key, (_, summary) in self._before.items()
        )


def _picture(root: Any) -> dict[int, tuple[Any, Any]]:
    """By id, each object and what tells its present contents. Holding the objects keeps their ids apart."""
    found: dict[int, tuple[Any, Any]] = {}
    waiting = [root]
    while waiting:
        if id(each := waiting.pop()) in found:
            continue
        if isinstance(each, _CONTAINERS):
            parts, hidden = [*each, *each.values()] if isinstance(each, dict) else list(each), None
        else:
            parts, hidden = list(_parts(each)), _hidden_contents(each)
        waiting += [part for part in parts if type(part) not in _PLAIN]
        found[id(each)] = each, ([part if type(part) in _PLAIN else id(part) for part in parts], hidden)
    return found


def _parts(each: Any) -> Iterator[Any]:
    if isinstance(each, FunctionType):
        yield from _variables(each)
    elif isinstance(each, partial):
        yield from (each.func, each.args, each.keywords)
    elif isinstance(each, CellType):
        with suppress(ValueError):  # the variable is not set yet
            yield each.cell_contents
    elif isinstance(each, type):
        yield from (*vars(each).values(), *each.__bases__) if _is_outside(each) else ()
    elif isinstance(each, Module | SimpleNamespace) or _is_outside(type(each)):
        yield from (type(each), getattr(each, "__dict__", None))
    elif not isinstance(each, Tensor | ModuleType):
        yield from (getattr(each, name, None) for name in ("__self__", "__func__", "fget", "func"))


def _variables(function: FunctionType) -> Iterator[Any]:
    yield function.__closure__
    if _is_outside(function):
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        names = _names(function.__code__)
        for value in map(function.__globals__.get, names):
            is_outside_module = isinstance(value, ModuleType) and _is_outside(value)
            yield from map(vars(value).get, names) if is_outside_module else [value]


def _names(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_outside(definition: type | FunctionType | ModuleType) -> bool:
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return str(name).partition(".")[0] not in _LIBRARIES


def _hidden_contents(each: Any) -> Any:
    """What compiled types keep out of sight."""
    if isinstance(each, np.ndarray):
        return xxhash.xxh3_64_intdigest(each.tobytes())
    if isinstance(each, np.random.Generator):
        return repr(each.bit_generator.state)
    if isinstance(each, np.random.RandomState):
        _, keys, *position = each.get_state()
        return np.asarray(keys).tobytes(), position
    if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
        return each.getstate()
    if isinstance(each, Iterator) and not isinstance(each, IOBase):
        return object()  # it has no state to compare, so it counts as changed
    return None
