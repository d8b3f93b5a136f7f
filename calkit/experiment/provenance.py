"""Which plugins a job used, and what their source was then."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from calkit.experiment.digest import digest
from calkit.experiment.store import Record
from calkit.registry import Registry
from calkit.registry.catalog import REGISTERED
from calkit.registry.entries import Entry


class TracingRegistry(Registry):
    """Notes every entry that is looked up, also by one plugin that uses another."""

    def __init__(self, plugins: Iterable[Any] = ()) -> None:
        super().__init__(plugins)
        self.used: set[str] = set()
        own = [plugin for plugin in self.plugins if plugin.file and not plugin.entry_point]
        self.own_modules = [plugin.hooks.__name__ for plugin in own if plugin in self.requested]
        # Read now: a file that is edited during the run is not what the run executes.
        self.described = self.provenance()
        sources = {plugin.name: _local_sources(plugin.hooks.__name__) for plugin in own}
        self.local_sources = {name: text for files in sources.values() for name, text in files.items()}
        hashes = {
            each["name"]: digest(each["digest"], sources.get(str(each["name"]))) for each in self.described
        }
        origins = {f"{entry.kind} {entry.name}": entry.origin for entry in self.entries()}
        self.digests = {name: hashes[origin] for name, origin in origins.items()}
        in_memory = {plugin.name for plugin in REGISTERED}
        self.registered = {name for name, origin in origins.items() if origin in in_memory}

    def entry(self, kind: str, name: str) -> Entry:
        entry = super().entry(kind, name)
        self.used.add(f"{kind} {name}")
        return entry

    def trace(self) -> dict[str, str]:
        return {name: self.digests[name] for name in sorted(self.used)}

    def is_current(self, record: Record) -> bool:
        return all(self.digests.get(name) == source for name, source in record["plugins"].items())


def _local_sources(module: str) -> dict[str, bytes]:
    """The plugin's files and those that it imports, unless they are installed, by their importable paths."""
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        for name, file in _files_of(waiting.pop().partition(".")[0]).items():
            if name not in sources:
                sources[name] = file.read_bytes()
                waiting += _imports(sources[name])
    return sources


def _imports(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError):  # such a file in the plugin's package cannot be one that it uses
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _files_of(top: str) -> dict[str, Path]:
    if top in sys.stdlib_module_names or top in ("calkit", "calkit_plugins", "__main__"):
        return {}
    # What a plugin imports inside a function is not loaded yet.
    spec = (
        getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    )
    folders = [
        Path(f) for f in getattr(spec, "submodule_search_locations", None) or () if not _is_installed(f)
    ]
    files = {f"{top}/{file.relative_to(root)}": file for root in folders for file in root.rglob("*.py")}
    file = getattr(spec, "origin", None) or getattr(sys.modules.get(top), "__file__", None) or ""
    return files or ({f"{top}.py": Path(file)} if file.endswith(".py") and not _is_installed(file) else {})


def _is_installed(path: str) -> bool:
    """In the environment, or beside a package's metadata, as `pip install --target` leaves it."""
    in_environment = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_environment or any(Path(path).parent.glob("*.dist-info"))
