"""`calkit plugins`: what is registered, and where it comes from."""

import json
from typing import TYPE_CHECKING, Any

from calkit.cli.options import Json, Plugins

if TYPE_CHECKING:
    from calkit.entries import Entry


def plugins(plugin: Plugins = None, as_json: Json = False) -> None:
    """List the experts, gates, calibrators and losses, with their options."""
    from calkit.registry import Registry

    registry = Registry(plugin or (), strict=False)
    packages = {each["name"]: each["package"] for each in registry.provenance()}
    entries = [_described(entry, packages[entry.origin]) for entry in registry.entries()]
    if as_json:
        print(json.dumps({"plugins": entries, "failures": registry.failures}, indent=2, default=repr))
        return
    _print_table(entries)
    for failure in registry.failures.values():
        print(f"Not loaded. {failure}")


def _described(entry: "Entry", package: str | None) -> dict[str, Any]:
    from calkit.options import REQUIRED

    options = {
        name: {"type": option.type_name} | ({} if option.default is REQUIRED else {"default": option.default})
        for name, option in entry.options.items()
    }
    return {
        **{"kind": entry.kind, "name": entry.name, "origin": entry.origin, "package": package},
        **{"description": entry.summary, "options": options},
    }


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_typed, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _print_table(entries: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = ("kind", "name", "origin", "description, options and defaults")
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, padding=(0, 2, 1, 0))
    for entry in entries:
        options = " ".join(
            f"{name}={_as_typed(o.get('default', '(required)'))}" for name, o in entry["options"].items()
        )
        about = Text("\n").join(
            Text(*part) for part in ((entry["description"], ""), (options, "dim")) if part[0]
        )
        table.add_row(
            entry["kind"], Text(entry["name"], "bold"), Text(entry["package"] or entry["origin"]), about
        )
    Console().print(table)
