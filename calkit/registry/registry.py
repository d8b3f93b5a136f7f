"""Makes the plugins' things by name."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn import Module

from calkit.errors import InputError, PluginError, suggest
from calkit.nn.context import Shapes
from calkit.registry.catalog import REGISTERED, Catalog
from calkit.registry.configurable import Configurable
from calkit.registry.discovery import load_plugin, plugin_of
from calkit.registry.entries import Entry
from calkit.registry.kinds import KINDS, Factories
from calkit.registry.options import REQUIRED, options_of, parse_spec, validated
from calkit.task import Task


class Registry(Catalog):
    """The installed plugins, those given to `calkit.register`, then `plugins`, each as `-p` takes it."""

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
        entry, chosen = self.prepare(kind, spec, **given)
        if KINDS[kind].product is Configurable:
            offered = {**offered, **_preset_options(entry, chosen.get("preset"))}
        taken = {name: value for name, value in offered.items() if name in entry.options}
        options = self.prepare(kind, entry.name, **taken)[1] | chosen
        for name, option in entry.options.items():
            if option.default is REQUIRED and name not in options:
                raise InputError(
                    f"The {kind} {entry.name} needs the option {name}: {entry.name}:{name}=VALUE."
                )
        made = entry.factory(*[self] * entry.takes_registry, *arguments, **options)
        if not KINDS[kind].accepts(made):
            raise PluginError(
                f"The {kind} {entry.name} must be a {KINDS[kind].product_name}, not {type(made).__name__}."
            )
        if isinstance(made, Configurable):
            made.bind(entry.name, self, None if isinstance(entry.factory, type) else chosen)
        return made

    def recreate(
        self, kind: str, name: str, options: dict[str, Any], arguments: dict[str, Any] | None
    ) -> Any:
        """A product like the one that had these `options`, and these `factory_arguments`."""
        if arguments is None:
            arguments = {
                key: value for key, value in options.items() if key in self.entry(kind, name).options
            }
        made = self.create(kind, name, given=arguments)
        if others := {key: value for key, value in options.items() if key not in arguments}:
            vars(made).update(validated(others, options_of(type(made), 0), f"the {kind} {name}"))
            made.validate()
        return made

    def calibrator(self, spec: str, /, **options: Any) -> Any:
        return self.create("calibrator", spec, given=options)

    def expert(self, spec: str, shapes: Shapes, /, **options: Any) -> Module:
        return self.create("expert", spec, shapes, given=options)

    def gate(self, spec: str, shapes: Shapes, count: int, /, **options: Any) -> Module:
        return self.create("gate", spec, shapes, count, given=options)

    def loss(self, spec: str, /, **options: Any) -> Module:
        return self.create("loss", spec, given=options)

    def loss_for(
        self, spec: str, task: Task, labels: Tensor, columns: int, preset: str | None = None, **options: Any
    ) -> Module:
        """A loss for `labels`, which is given their `prior`, `multilabel` and `preset` if it takes them."""
        entry = self.prepare("loss", spec)[0]
        if task.multilabel and "multilabel" not in entry.options:
            raise InputError(
                f"The loss {entry.name} cannot serve a multi-label task: it has no option multilabel."
            )
        offered: dict[str, Any] = {"multilabel": task.multilabel, "preset": preset}
        if "prior" in entry.options:
            offered["prior"] = task.class_shares(labels, columns)
        return self.create("loss", spec, offered=offered, given=options).to(labels.device)


def _preset_options(entry: Entry, preset: str | None) -> Mapping[str, Any]:
    presets = getattr(entry.factory, "presets", {})
    if preset is not None and preset not in presets:
        listing = f"Choose from {', '.join(presets)}." if presets else "It has none."
        raise InputError(f"{entry.name} has no preset {preset!r}.{suggest(preset, presets)} {listing}")
    return presets.get(preset, {})


@cache
def default_registry() -> Registry:
    return Registry()


def registry_with(plugins: Registry | Iterable[Any]) -> Registry:
    if isinstance(plugins, Registry):
        return plugins
    return Registry(plugins) if plugins else default_registry()


def register(*plugins: Any, replace: bool = False, **factories: Factories) -> None:
    """Adds plugins for the rest of this process, or factories by kind and name: `experts={"mine": Mine}`.

    `replace` lets them take names that others have.
    """
    kinds = {kind.plural: kind.name for kind in KINDS.values()}
    for plural in factories.keys() - kinds.keys():
        raise InputError(f"register takes {', '.join(kinds)}, not {plural}.{suggest(plural, kinds)}")
    added = [load_plugin(source) for source in plugins]
    if any(factories.values()) or not added:
        added.append(
            plugin_of("calkit.register", {kinds[plural]: named for plural, named in factories.items()})
        )
    added = [dataclasses.replace(plugin, replaces=replace) for plugin in added]
    trial = Registry()
    for plugin in added:
        trial.add(plugin, again=True)
    REGISTERED.extend(added)
    default_registry.cache_clear()
