"""Makes the plugins' experts, gates, calibrators and losses by name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.errors import InputError, PluginError, suggest
from calkit.registry.catalog import Catalog
from calkit.registry.entries import Entry
from calkit.registry.options import REQUIRED, options_of, parse_spec, validated

if TYPE_CHECKING:
    from calkit.calibration.calibrator import Calibrator
    from calkit.nn.context import Shapes

_ARGUMENTS = "_factory_arguments"


def factory_arguments(model: "Calibrator") -> dict[str, Any] | None:
    """What the function that made `model` was given. None if its class did, whose fields say it all."""
    return vars(model).get(_ARGUMENTS)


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
        entry, options = self.prepare(kind, spec, **given)
        taken = {name: value for name, value in offered.items() if name in entry.options}
        options = self.prepare(kind, entry.name, **taken)[1] | options
        for name, option in entry.options.items():
            if option.default is REQUIRED and name not in options:
                raise InputError(
                    f"The {kind} {entry.name} needs the option {name}: {entry.name}:{name}=VALUE."
                )
        made = entry.factory(*[self] * entry.takes_registry, *arguments, **options)
        if kind != "calibrator" and not isinstance(made, Module):
            raise PluginError(
                f"The {kind} {entry.name} must be a torch.nn.Module, not {type(made).__name__}."
            )
        return made

    def calibrator(self, spec: str, /, **options: Any) -> "Calibrator":
        from calkit.calibration.calibrator import Calibrator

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
        vars(model)[_ARGUMENTS] = None if isinstance(entry.factory, type) else options
        model.validate()
        return model

    def recreate(self, name: str, options: dict[str, Any], arguments: dict[str, Any] | None) -> "Calibrator":
        """A calibrator like the one that had these `options`, and these `factory_arguments`."""
        entry = self.entry("calibrator", name)
        if arguments is None:
            arguments = {key: value for key, value in options.items() if key in entry.options}
        model = self.calibrator(name, **arguments)
        if others := {key: value for key, value in options.items() if key not in arguments}:
            vars(model).update(validated(others, options_of(type(model), 0), f"the calibrator {name}"))
            model.validate()
        return model

    def expert(self, spec: str, shapes: "Shapes", /, **options: Any) -> Module:
        return self.create("expert", spec, shapes, given=options)

    def gate(self, spec: str, shapes: "Shapes", count: int, /, **options: Any) -> Module:
        return self.create("gate", spec, shapes, count, given=options)

    def loss(self, spec: str, /, **options: Any) -> Module:
        return self.create("loss", spec, given=options)

    def loss_for(
        self,
        spec: str,
        labels: Tensor,
        classes: int,
        multilabel: bool = False,
        preset: str | None = None,
        **options: Any,
    ) -> Module:
        """A loss for `labels`, which is given their `prior`, `multilabel` and `preset` if it takes them."""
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
        return self.create("loss", spec, offered=offered, given=options).to(labels.device)
