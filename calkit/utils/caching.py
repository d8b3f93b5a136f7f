"""Objects that never change, and so can keep what is derived from them."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self


class Caching:
    def cached[Value](self, function: Callable[[Self], Value], key: Hashable = None) -> Value:
        """function(self), computed once. Give a `key` if the function is made anew for each call."""
        key = function if key is None else key
        if key not in self._derived:
            self._derived[key] = function(self)
        return self._derived[key]

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_derived"}
