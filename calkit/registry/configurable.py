"""A product of the registry that knows its name and options, so that it can be saved and made again."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(kw_only_default=True)
class Configurable:
    """A subclass is a dataclass, and its fields are its options."""

    plugin_kind: ClassVar[str]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # What the function that made it was given. None if its class did, whose fields say it all.
    factory_arguments: dict[str, Any] | None = None

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """The registry is unpickled first, because it loads the plugin files that the classes may be in."""
        return _blank, (vars(self).get("registry"), type(self)), vars(self)

    def bind(self, name: str, registry: Any, factory_arguments: dict[str, Any] | None) -> None:
        vars(self).update(name=name, registry=registry, factory_arguments=factory_arguments)
        self.validate()

    def validate(self) -> None:
        """Raises InputError if the options do not go together, or name something that is not registered."""

    @cached_property
    def name(self) -> str:
        """The name that it is registered under."""
        return type(self).__name__

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]


def _blank(registry: Any, cls: type[Configurable]) -> Configurable:
    return object.__new__(cls)
