"""What plugins announce: factories, each with a kind, a name and an origin."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pluggy

from calkit.discovery import Plugin, blaming
from calkit.errors import PluginError, suggest
from calkit.hooks import HOOKS
from calkit.options import Option, options_of

# How many arguments calkit passes to a factory before the options: shapes, and the number of experts.
_SUPPLIED = {"expert": 1, "gate": 2, "calibrator": 0, "loss": 0}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    factory: Callable[..., Any]
    origin: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise PluginError(
                f"The plugin {self.origin} has the {self.kind} name {self.name!r}. Use letters, digits, _ and -."
            )
        if not callable(self.factory) or hasattr(type(self.factory), "state_dict"):
            raise PluginError(
                f"The plugin {self.origin} must announce the {self.kind} {self.name} as a class or a function "
                f"that makes one, not as a {type(self.factory).__name__} object."
            )

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.factory.__doc__ or "").partition("\n")[0]

    @cached_property
    def takes_registry(self) -> bool:
        return next(iter(inspect.signature(self.factory).parameters), None) == "registry"

    @cached_property
    def options(self) -> dict[str, Option]:
        with blaming(self.origin, f"to declare the options of {self.name}"):
            return options_of(self.factory, _SUPPLIED[self.kind] + self.takes_registry)


def announced_by(plugin: Plugin, manager: pluggy.PluginManager) -> list[Entry]:
    """Registers the plugin with pluggy and calls its hooks."""
    _require_known_hooks(plugin, manager)
    entries = []
    with blaming(plugin.name, "in a hook"):
        manager.register(plugin.hooks)
        manager.check_pending()
        others = manager.get_plugins() - {plugin.hooks}
        for kind, hook in HOOKS.items():
            for factories in manager.subset_hook_caller(hook, others)():
                if not isinstance(factories, Mapping):
                    raise TypeError(f"{hook} must return a dict of names and factories")
                entries += [Entry(kind, name, factory, plugin.name) for name, factory in factories.items()]
    if not entries:
        raise PluginError(
            f"The plugin {plugin.name} registers nothing. Decorate one of {', '.join(HOOKS.values())} "
            "with @calkit.hookimpl, and return a dict of names and factories from it."
        )
    return entries


def _require_known_hooks(plugin: Plugin, manager: pluggy.PluginManager) -> None:
    for name in dir(plugin.hooks):
        if not name.startswith("calkit_") or not inspect.isroutine(getattr(plugin.hooks, name)):
            continue
        marks = manager.parse_hookimpl_opts(plugin.hooks, name)
        if ((marks or {}).get("specname") or name) not in HOOKS.values():
            raise PluginError(
                f"The plugin {plugin.name} has the unknown hook {name}.{suggest(name, HOOKS.values())}"
            )
        if marks is None:
            raise PluginError(f"In the plugin {plugin.name}, {name} lacks the decorator @calkit.hookimpl.")
