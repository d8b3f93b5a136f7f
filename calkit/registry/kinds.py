"""The four hooks. Each only announces factories by name; ordinary classes do the work."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("calkit")
hookimpl = pluggy.HookimplMarker("calkit")

Factory = Callable[..., Any]
Factories = Mapping[str, Factory]
HOOKS = {
    "expert": "calkit_experts",
    "gate": "calkit_gates",
    "calibrator": "calkit_calibrators",
    "loss": "calkit_losses",
}


class Hooks:
    @hookspec
    def calkit_experts(self) -> Factories | None:
        """`factory(shapes, **options)` makes a module: batch -> a tensor or a `LastHop`."""

    @hookspec
    def calkit_gates(self) -> Factories | None:
        """`factory(shapes, count, **options)` makes a module: batch -> (indices, weights, loss)."""

    @hookspec
    def calkit_calibrators(self) -> Factories | None:
        """`factory(**options)` makes a `Calibrator`."""

    @hookspec
    def calkit_losses(self) -> Factories | None:
        """`factory(**options)` makes a module: (logits, labels) -> a scalar."""
