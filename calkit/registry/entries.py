"""What plugins announce: factories, each with a kind, a name and an origin."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pluggy
from torch.nn import Module

from calkit.errors import PluginError, suggest
from calkit.registry.discovery import Plugin
from calkit.registry.kinds import HOOKS, KINDS
from calkit.registry.options import Option, options_of, unwrapped
from calkit.registry.plugin_errors import blaming


@dataclass(frozen=True)
class Entry:
    """`origin` is the name of the plugin that announced it."""

    kind: str
    name: str
    factory: Callable[..., Any]
    origin: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise PluginError(
                f"The plugin {self.origin} has the {self.kind} name {self.name!r}. "
                "Use letters, digits, _ and -."
            )
        with blaming(self.origin, f"to declare the {self.kind} {self.name}"):
            is_factory = self._is_factory()
        if not is_factory:
            arguments = ", ".join([*KINDS[self.kind].arguments, "**options"])
            raise PluginError(
                f"The plugin {self.origin} must announce the {self.kind} {self.name} as a class or "
                f"function that takes ({arguments}) and makes one."
            )

    def _is_factory(self) -> bool:
        """It is not if it is the finished module, or the loss function itself."""
        if not callable(self.factory) or isinstance(self.factory, Module):
            return False
        if self.options.keys() >= {"logits", "labels"}:
            return False
        try:
            inspect.signature(self.factory).bind_partial(*range(self._supplied))
        except TypeError:
            return False
        return True

    @property
    def summary(self) -> str:
        """The first line of the factory's docstring, unless that is just a dataclass's signature."""
        described = unwrapped(self.factory)
        line = inspect.cleandoc(described.__doc__ or "").partition("\n")[0]
        return "" if line.startswith(f"{getattr(described, '__name__', '')}(") else line

    @cached_property
    def takes_registry(self) -> bool:
        return next(iter(inspect.signature(self.factory).parameters), None) == "registry"

    @property
    def _supplied(self) -> int:
        return len(KINDS[self.kind].arguments) + self.takes_registry

    @cached_property
    def options(self) -> dict[str, Option]:
        return options_of(self.factory, self._supplied)


def announced_by(plugin: Plugin, manager: pluggy.PluginManager) -> list[Entry]:
    """Calls the plugin's hooks. It is the manager's only plugin meanwhile, so every answer is its own."""
    entries = []
    try:
        with blaming(plugin.name, "in a hook"):
            _require_known_hooks(plugin, manager)
            manager.register(plugin.hooks, plugin.name)
            manager.check_pending()
            for kind in KINDS.values():
                for named in getattr(manager.hook, kind.hook)():
                    if not isinstance(named, Mapping):
                        raise TypeError(f"{kind.hook} must return a dict of names and factories")
                    entries += [
                        Entry(kind.name, name, factory, plugin.name) for name, factory in named.items()
                    ]
    finally:
        if manager.has_plugin(plugin.name):
            manager.unregister(name=plugin.name)
    if not entries:
        raise PluginError(
            f"The plugin {plugin.name} registers nothing. Decorate one of {', '.join(HOOKS)} "
            "with @calkit.hookimpl, and return a dict of names and factories from it."
        )
    return entries


def _require_known_hooks(plugin: Plugin, manager: pluggy.PluginManager) -> None:
    for name in dir(plugin.hooks):
        if not inspect.isroutine(inspect.getattr_static(plugin.hooks, name, None)):
            continue
        marks = manager.parse_hookimpl_opts(plugin.hooks, name)
        if marks is None and not name.startswith("calkit_"):
            continue
        if ((marks and marks["specname"]) or name) not in HOOKS:
            raise PluginError(
                f"The plugin {plugin.name} has the unknown hook {name}.{suggest(name, HOOKS)} "
                f"The hooks are {', '.join(HOOKS)}."
            )
        if marks is None:
            raise PluginError(f"In the plugin {plugin.name}, {name} lacks the decorator @calkit.hookimpl.")
