"""The kinds of plugin. Hooks, `register`, the listing and the conformance checks follow from this table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pluggy
from torch.nn import Module

from calkit.registry.configurable import Configurable

hookimpl = pluggy.HookimplMarker("calkit")

Factory = Callable[..., Any]
Factories = Mapping[str, Factory]


@dataclass(frozen=True)
class Kind:
    """A factory of this kind takes `arguments`, then its options, and makes a `product`."""

    name: str
    plural: str
    arguments: tuple[str, ...]
    product: type
    product_name: str = "torch.nn.Module"

    @property
    def hook(self) -> str:
        """It takes no arguments, and returns a dict of names and factories."""
        return f"calkit_{self.plural}"

    def accepts(self, made: Any) -> bool:
        return isinstance(made, self.product) and (
            not isinstance(made, Configurable) or made.plugin_kind == self.name
        )


KINDS = {
    kind.name: kind
    for kind in (
        Kind("expert", "experts", ("shapes",), Module),
        Kind("gate", "gates", ("shapes", "count"), Module),
        Kind("calibrator", "calibrators", (), Configurable, "calkit.Calibrator"),
        Kind("loss", "losses", (), Module),
        Kind("classifier", "classifiers", (), Configurable, "calkit.Classifier"),
        Kind("rule", "rules", (), Configurable, "calkit.Rule"),
        Kind("dataset", "datasets", (), object),  # calkit.data checks it, and converts PyG's
    )
}
HOOKS = [kind.hook for kind in KINDS.values()]


def plugin_manager() -> pluggy.PluginManager:
    manager, hookspec = pluggy.PluginManager("calkit"), pluggy.HookspecMarker("calkit")
    manager.add_hookspecs(SimpleNamespace(**{hook: hookspec(lambda: None) for hook in HOOKS}))  # type: ignore[arg-type]
    return manager
