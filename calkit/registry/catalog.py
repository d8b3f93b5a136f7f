"""A set of plugins, and which of them supplies each name."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from calkit.errors import InputError, PluginError, suggest
from calkit.registry.discovery import Plugin, installed_plugins, load_plugin
from calkit.registry.entries import Entry, announced_by
from calkit.registry.kinds import KINDS, plugin_manager

# What `calkit.register` added. To this process they are as good as installed.
REGISTERED: list[Plugin] = []


class Catalog:
    """Each of `plugins` is a file, a module, an object with hooks, or "no:NAME" to switch something off.

    An installed plugin that fails is noted in `failures`. So is one of `plugins` unless `strict`.
    """

    def __init__(self, plugins: Iterable[Any] = (), *, strict: bool = True) -> None:
        self.manager = plugin_manager()
        self.failures: dict[str, str] = {}
        self.requested: list[Plugin] = []  # the plugins that `plugins` turned out to be
        self._supplied: dict[tuple[str, str], tuple[Entry, Plugin]] = {}
        self._contested: dict[tuple[str, str], str] = {}
        given = [plugins] if isinstance(plugins, str | os.PathLike) else list(plugins)
        self._switches = [source for source in given if isinstance(source, str) and source.startswith("no:")]
        loaders = installed_plugins()
        self._add_installed(loaders)
        for plugin in REGISTERED:
            self._load(plugin.name, partial(self.add, plugin, again=True), strict=False)
        for source in given:
            if source not in self._switches:
                loader = loaders.get(str(source), partial(load_plugin, source))
                self._load(str(source), partial(self._add_requested, loader), strict)

    def _add_installed(self, loaders: dict[str, Callable[[], Plugin]]) -> None:
        """no:NAME leaves out the plugin of that name or, if there is none, the entry of that name.

        Where kinds share a name, that is the first kind's entry, and no:KIND:NAME names another's.
        """
        unwanted = {switch.removeprefix("no:") for switch in self._switches}
        for name in [name for name in loaders if name not in unwanted]:
            self._load(name, lambda name=name: self.add(loaders[name]()), strict=False)  # type: ignore[misc]
        keys = {":".join(key): key for key in self._supplied}
        keys |= {entry.name: (entry.kind, entry.name) for entry in reversed(self.entries())}
        for name in sorted(unwanted - loaders.keys()):
            if name not in keys:
                hint = suggest(name, [*loaders, *keys])
                raise InputError(f"Nothing that is installed is called {name!r}.{hint}")
            self._supplied.pop(keys[name], None)

    def _add_requested(self, loader: Callable[[], Plugin]) -> None:
        self.requested.append(self.add(loader()))

    def _load(self, name: str, load: Callable[[], Any], strict: bool) -> None:
        try:
            load()
        except PluginError as error:
            if strict:
                raise
            self.failures[name] = str(error)

    def add(self, plugin: Plugin, *, again: bool = False) -> Plugin:
        """Adds all of its entries or, after an error, none. If it is here already, returns the one that is.

        With `again` it may take over from a plugin of its own name, as when a notebook's cell is run twice.
        """
        for other in self.plugins:
            if plugin.is_same_as(other):
                return other
        entries = {(entry.kind, entry.name): entry for entry in announced_by(plugin, self.manager)}
        rivals = {key: self._supplied[key][1] for key in entries if key in self._supplied}
        clashes = {
            key: _clash(*key, rival, plugin, self._switch_for(*key))
            for key, rival in rivals.items()
            if not (plugin.replaces or (again and rival.name == plugin.name and not rival.entry_point))
        }
        if clashes:
            # A clash of installed plugins stops nothing else, but neither of them gets the name.
            self._contested |= clashes if plugin.entry_point else {}
            raise PluginError(next(iter(clashes.values())))
        self._supplied |= {key: (entry, plugin) for key, entry in entries.items()}
        self._contested = {key: clash for key, clash in self._contested.items() if key not in entries}
        return plugin

    def _switch_for(self, kind: str, name: str) -> str:
        first = next(each for each in KINDS if (each, name) in self._supplied)
        return name if first == kind else f"{kind}:{name}"

    @property
    def plugins(self) -> list[Plugin]:
        """Those that supply something."""
        return list(dict.fromkeys(plugin for _, plugin in self._supplied.values()))

    def entries(self, kind: str | None = None) -> list[Entry]:
        kinds = list(KINDS) if kind is None else [kind]
        return [self._supplied[key][0] for each in kinds for key in sorted(self._supplied) if key[0] == each]

    def entry(self, kind: str, name: str) -> Entry:
        if (kind, name) in self._contested:
            raise PluginError(self._contested[kind, name])
        if (kind, name) in self._supplied:
            return self._supplied[kind, name][0]
        if name in self.failures:
            raise PluginError(self.failures[name])
        names = [entry.name for entry in self.entries(kind)]
        plurals = [each.plural for each in KINDS.values() if (each.name, name) in self._supplied]
        others = [f" {name!r} is among the {plural}." for plural in plurals]
        raise PluginError(
            f"There is no {kind} {name!r}.{''.join(others) or suggest(name, names)} Choose from "
            f"{', '.join(names)}, or supply its plugin: install it, or pass -p FILE "
            "(in Python, plugins=[FILE])."
            + "".join(f" It may be in a plugin that failed. {failure}" for failure in self.failures.values())
        )

    def provenance(self) -> list[dict[str, str | None]]:
        """Each plugin's name (its entries' origin), its package and a hash of its source."""
        return [plugin.describe() for plugin in self.plugins]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Plugins travel by path or name. What was registered without a file stays with its process."""
        own = [p for p in self.plugins if not p.entry_point and (p.file or p in self.requested)]
        return type(self), (self._switches,), {"sources": [plugin.source for plugin in own]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for source in state["sources"]:
            # The pickled object may never have used this plugin, and must load without it.
            with suppress(PluginError):
                self.requested.append(self.add(dataclasses.replace(load_plugin(source), replaces=True)))


def _clash(kind: str, name: str, first: Plugin, second: Plugin, own_switch: str) -> str:
    switch = first.name if second.entry_point else own_switch
    remedy = f"pass -p no:{switch} to use the second" if first.entry_point else "leave one out"
    return (
        f"The plugins {first.name} and {second.name} both register the {kind} {name!r}. "
        f"Rename one, or {remedy} (calkit.register takes replace=True)."
    )
