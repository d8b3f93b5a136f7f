"""`calkit plugins`: what is registered, and where it comes from."""

import json
from typing import TYPE_CHECKING, Any

from calkit.cli.options import Json, Plugins
from calkit.errors import PluginError

if TYPE_CHECKING:
    from calkit.registry.entries import Entry


def plugins(plugin: Plugins = None, as_json: Json = False) -> None:
    """List the calibrators, classifiers and all other plugins, with their options."""
    from calkit.registry import Registry
    from calkit.registry.options import as_written

    registry = Registry(plugin or (), strict=False)
    packages = {each["name"]: each["package"] for each in registry.provenance()}
    entries = [_described(entry, packages[entry.origin]) for entry in registry.entries()]
    if as_json:
        print(json.dumps({"plugins": entries, "failures": registry.failures}, indent=2, default=as_written))
    else:
        _print_list(entries, registry.failures)
    if failed := [source for source in plugin or () if source in registry.failures]:
        raise PluginError(registry.failures[failed[0]])


def _described(entry: "Entry", package: str | None) -> dict[str, Any]:
    from calkit.registry.options import REQUIRED

    options = {
        name: {"type": option.type_name} | ({} if option.default is REQUIRED else {"default": option.default})
        for name, option in entry.options.items()
    }
    return {
        "kind": entry.kind,
        "name": entry.name,
        "origin": entry.origin,
        "package": package,
        "description": entry.summary,
        "options": options,
    }


def _print_list(entries: list[dict[str, Any]], failures: dict[str, str]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    from calkit.registry.options import as_written

    console = Console()
    for entry in entries:
        origin = ", ".join(filter(None, (entry["origin"], entry["package"])))
        options = [
            f"{name}={as_written(o.get('default', '(required)'))}" for name, o in entry["options"].items()
        ]
        console.print(
            Text.assemble(f"{entry['kind']} ", (entry["name"], "bold"), (f"  from {origin}", "dim"))
        )
        for line in filter(None, (entry["description"], "  ".join(options))):
            console.print(Padding(Text(line), (0, 0, 0, 4), expand=False))
    for failure in failures.values():
        print(f"Not loaded. {failure}")
