"""`calkit check`: whether plugins keep their contracts."""

from typing import TYPE_CHECKING, Annotated

import typer

from calkit.cli.options import Plugins
from calkit.errors import InputError, suggest

if TYPE_CHECKING:
    from calkit.registry import Registry


def check(
    specs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SPEC]...", help="Check just these, with their options.", show_default=False),
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Check what the given plugins register, or else all that is installed but for datasets."""
    from calkit.registry import Registry
    from calkit.testing.checking import RULES, check
    from calkit.testing.rules import ConformanceError

    registry = Registry(plugin or ())
    failed = [] if specs or registry.requested else list(registry.failures.values())
    for kind, spec in _named(registry, specs) if specs else _supplied(registry):
        try:
            check(registry, kind, spec)
            print(f"ok      {kind} {spec} ({len(RULES[kind])} rules)", flush=True)
        except ConformanceError as error:
            print(f"FAILED  {kind} {spec}", flush=True)
            failed += map(str, error.failures)
    if failed:
        print("", "\n\n".join(failed), sep="\n")
        raise typer.Exit(1)


def _supplied(registry: "Registry") -> list[tuple[str, str]]:
    """Checking a dataset may download it, so those of installed plugins wait until they are asked for."""
    origins = {plugin.name for plugin in registry.requested}
    entries = [e for e in registry.entries() if (e.origin in origins if origins else e.kind != "dataset")]
    return [(entry.kind, entry.name) for entry in entries]


def _named(registry: "Registry", specs: list[str]) -> list[tuple[str, str]]:
    from calkit.registry.options import parse_spec

    chosen = []
    for spec in specs:
        (name, options), names = parse_spec(spec), [entry.name for entry in registry.entries()]
        if name not in names:
            hint = suggest(name, names) or " To check a file or a module, pass it with -p."
            raise InputError(registry.failures.get(name, f"Nothing is registered as {name!r}.{hint}"))
        named = [entry for entry in registry.entries() if entry.name == name]
        # An expert and a classifier can share a name, but not the options.
        fitting = [entry for entry in named if options.keys() <= entry.options.keys()]
        chosen += [(entry.kind, spec) for entry in fitting or named]
    return chosen
