"""Which plugins a job used, and what their source was then."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from calkit.entries import Entry
from calkit.experiment.digest import digest
from calkit.experiment.store import Record
from calkit.registry import Registry


class TracingRegistry(Registry):
    """Notes every entry that is looked up, also by one plugin that uses another."""

    def __init__(self, plugins: Iterable[Any] = ()) -> None:
        super().__init__(plugins)
        self.used: set[str] = set()
        self.own_modules = [
            plugin.hooks.__name__ for plugin in self.plugins if plugin.file and not plugin.entry_point
        ]
        # Read now: a file that is edited during the run is not what the run executes.
        self.described = self.provenance()
        self.local_sources: dict[str, bytes] = {}
        by_origin = {}
        for plugin, described in zip(self.plugins, self.described, strict=True):
            sources = {} if plugin.entry_point or not plugin.file else _local_sources(plugin.hooks)
            self.local_sources |= sources
            by_origin[plugin.name] = digest(described["digest"], sources)
        self.digests = {f"{entry.kind} {entry.name}": by_origin[entry.origin] for entry in self.entries()}

    def entry(self, kind: str, name: str) -> Entry:
        entry = super().entry(kind, name)
        self.used.add(f"{kind} {name}")
        return entry

    def trace(self) -> dict[str, str]:
        return {name: self.digests[name] for name in sorted(self.used)}

    def is_current(self, record: Record) -> bool:
        return all(self.digests.get(name) == source for name, source in record["plugins"].items())


def _local_sources(plugin: Any) -> dict[str, bytes]:
    """The plugin's files and those that it imports, unless they are installed, by their importable paths."""
    sources: dict[str, bytes] = {}
    waiting = [plugin.__name__]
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
    module = sys.modules.get(top)
    if top in sys.stdlib_module_names or top in ("calkit", "calkit_plugins", "__main__"):
        return {}
    folders = [Path(folder) for folder in getattr(module, "__path__", ()) if not _is_installed(folder)]
    files = {
        f"{top}/{file.relative_to(root).as_posix()}": file for root in folders for file in root.rglob("*.py")
    }
    file = getattr(module, "__file__", None) or ""
    return files or ({f"{top}.py": Path(file)} if file.endswith(".py") and not _is_installed(file) else {})


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
