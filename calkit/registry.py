"""A set of plugins, and the making of their experts, gates, calibrators and losses by name."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import pluggy
import torch
from torch import Tensor
from torch.nn import Module

from calkit.discovery import Plugin, installed_plugins, load_plugin
from calkit.entries import Entry, announced_by
from calkit.errors import InputError, PluginError, suggest
from calkit.hooks import HOOKS, Hooks
from calkit.options import REQUIRED, parse_spec, validated

if TYPE_CHECKING:
    from calkit.base import Calibrator
    from calkit.context import Shapes


class Registry:
    """The installed plugins, then `plugins`: files, modules, objects, or "no:NAME" to leave one out.

    An installed plugin that fails is noted in `failures`. So is one of `plugins` unless `strict`.
    """

    def __init__(self, plugins: Iterable[Any] = (), *, strict: bool = True) -> None:
        self.manager = pluggy.PluginManager("calkit")
        self.manager.add_hookspecs(Hooks)
        self.failures: dict[str, str] = {}
        self._plugins: list[Plugin] = []
        self._entries: dict[tuple[str, str], Entry] = {}
        self.given = [plugins] if isinstance(plugins, str | os.PathLike) else list(plugins)
        left_out = [source for source in self.given if isinstance(source, str) and source.startswith("no:")]
        loaders = installed_plugins()
        for name in {source.removeprefix("no:") for source in left_out}:
            if not loaders.pop(name, None):
                raise InputError(f"No installed plugin is called {name!r}.{suggest(name, loaders)}")
        for name, loader in loaders.items():
            self._load(name, loader, strict=False)
        for source in self.given:
            if source not in left_out:
                self._load(str(source), loaders.get(str(source), partial(load_plugin, source)), strict)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.given,)

    def __deepcopy__(self, memo: Any) -> "Registry":
        return self

    def _load(self, name: str, loader: Callable[[], Plugin], strict: bool) -> None:
        try:
            self.add(loader())
        except PluginError as error:
            if strict:
                raise
            self.failures[name] = str(error)

    def add(self, plugin: Plugin, *, replace: bool = False) -> None:
        """All of the plugin's entries or, after an error, none. A plugin that is here already is skipped."""
        if any(plugin.is_same_as(other) for other in self._plugins):
            return
        try:
            self.add_entries(announced_by(plugin, self.manager), replace=replace)
        except PluginError:
            if self.manager.is_registered(plugin.hooks):
                self.manager.unregister(plugin.hooks)
            raise
        self._plugins.append(plugin)

    def add_entries(self, entries: list[Entry], *, replace: bool = False) -> None:
        for entry in entries:
            rival = self._entries.get((entry.kind, entry.name))
            # One origin may announce a name again, as a notebook cell does when it is run twice.
            if rival and rival.origin != entry.origin and not replace:
                raise PluginError(
                    f"The plugins {rival.origin} and {entry.origin} both register the {entry.kind} {entry.name!r}. "
                    "Rename one, or switch an installed plugin off with -p no:NAME (in Python, replace=True)."
                )
        self._entries |= {(entry.kind, entry.name): entry for entry in entries}

    def entries(self, kind: str | None = None) -> list[Entry]:
        kinds = list(HOOKS) if kind is None else [kind]
        return [entry for each in kinds for key, entry in sorted(self._entries.items()) if key[0] == each]

    def entry(self, kind: str, name: str) -> Entry:
        if (kind, name) in self._entries:
            return self._entries[kind, name]
        if name in self.failures:
            raise PluginError(self.failures[name])
        names = [entry.name for entry in self.entries(kind)]
        raise PluginError(
            f"There is no {kind} {name!r}.{suggest(name, names)} Choose from {', '.join(names)}, or supply its "
            "plugin: install it, or pass -p FILE (in Python, plugins=[FILE])."
            + "".join(f" It may be in a plugin that failed. {failure}" for failure in self.failures.values())
        )

    def provenance(self) -> list[dict[str, str | None]]:
        """Each plugin's name (its entries' origin), its package and a hash of its source."""
        return [plugin.describe() for plugin in self._plugins]

    def prepare(self, kind: str, spec: str, /, **options: Any) -> tuple[Entry, dict[str, Any]]:
        """The entry that `spec` names, and its checked options: the spec's, then the keywords."""
        name, written = parse_spec(spec)
        entry = self.entry(kind, name)
        return entry, validated(written | options, entry.options, f"the {kind} {name}")

    def create(
        self,
        kind: str,
        spec: str,
        *arguments: Any,
        offered: Mapping[str, Any] = {},
        given: Mapping[str, Any] = {},
    ) -> Any:
        """Calls a factory. An `offered` option counts where the factory takes it and nothing else sets it."""
        entry, options = self.prepare(kind, spec, **given)
        taken = {name: value for name, value in offered.items() if name in entry.options}
        options = self.prepare(kind, entry.name, **taken)[1] | options
        for name, option in entry.options.items():
            if option.default is REQUIRED and name not in options:
                raise InputError(f"The {kind} {entry.name} needs the option {name}.")
        made = entry.factory(*[self] * entry.takes_registry, *arguments, **options)
        if kind != "calibrator" and not isinstance(made, Module):
            raise PluginError(
                f"The {kind} {entry.name} must be a torch.nn.Module, not {type(made).__name__}."
            )
        return made

    def calibrator(self, spec: str, /, **options: Any) -> "Calibrator":
        from calkit.base import Calibrator

        entry, options = self.prepare("calibrator", spec, **options)
        presets, preset = getattr(entry.factory, "presets", {}), options.get("preset")
        if preset is not None and preset not in presets:
            listing = f"Choose from {', '.join(presets)}." if presets else "It has none."
            raise InputError(f"{entry.name} has no preset {preset!r}.{suggest(preset, presets)} {listing}")
        model = self.create("calibrator", entry.name, offered=presets.get(preset, {}), given=options)
        if not isinstance(model, Calibrator):
            raise PluginError(
                f"The calibrator {entry.name} must be a calkit.Calibrator, not {type(model).__name__}."
            )
        model.name, model.registry = entry.name, self
        model.validate()
        return model

    def expert(self, spec: str, shapes: "Shapes", /, **options: Any) -> Module:
        return self.create("expert", spec, shapes, given=options)

    def gate(self, spec: str, shapes: "Shapes", count: int, /, **options: Any) -> Module:
        return self.create("gate", spec, shapes, count, given=options)

    def loss(self, spec: str, /, **options: Any) -> Module:
        return self.create("loss", spec, given=options)

    def loss_for(
        self, spec: str, labels: Tensor, classes: int, multilabel: bool = False, preset: str | None = None
    ) -> Module:
        """A loss for training on `labels`, given their `prior`, `multilabel` and `preset` if it takes them."""
        entry = self.prepare("loss", spec)[0]
        if multilabel and "multilabel" not in entry.options:
            raise InputError(
                f"The loss {entry.name} cannot serve a multi-label task: it has no option multilabel."
            )
        offered: dict[str, Any] = {"multilabel": multilabel, "preset": preset}
        if "prior" in entry.options:
            known = (labels >= 0).sum(0).clamp(min=1).double()
            counts = (
                (labels > 0).sum(0) if multilabel else torch.bincount(labels[labels >= 0], minlength=classes)
            )
            offered["prior"] = counts / known
        return self.create("loss", spec, offered=offered).to(labels.device)
