"""Finds plugins: installed ones, files, modules and objects."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from calkit.errors import PluginError


@dataclass(frozen=True)
class Plugin:
    """`hooks` is the module or object that has the hook functions. `package` is its distribution's entry point."""

    name: str
    hooks: Any
    entry_point: importlib.metadata.EntryPoint | None = None

    @property
    def file(self) -> Path | None:
        file = getattr(self.hooks, "__file__", None) if isinstance(self.hooks, ModuleType) else None
        return Path(file) if file else None

    def is_same_as(self, other: "Plugin") -> bool:
        """A source file and its installed copy are one plugin."""
        if self.hooks is other.hooks or not (self.file and other.file):
            return self.hooks is other.hooks
        return self.file.name == other.file.name and _digest([self.file]) == _digest([other.file])

    def describe(self) -> dict[str, str | None]:
        """`digest` is a hash of the plugin's source: its file or, if it is in a package, that whole package."""
        distribution = self.entry_point.dist if self.entry_point else None
        package = sys.modules.get(getattr(self.hooks, "__name__", "").partition(".")[0])
        files = [
            file for folder in getattr(package, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))
        ]
        return {
            "name": self.name,
            "package": f"{distribution.name} {distribution.version}" if distribution else None,
            "digest": _digest(files or [self.file]) if self.file else None,
        }


def _digest(files: list[Path]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files if file.is_file()))


@contextmanager
def blaming(name: str, action: str) -> Iterator[None]:
    """Turns whatever a plugin's own code raises into one error that names the plugin."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"The plugin {name} failed {action}: {type(error).__name__}: {error}") from error


def installed_plugins() -> dict[str, Callable[[], Plugin]]:
    """A loader for each entry point of the group `calkit`, calkit's own first."""
    loaders: dict[str, Callable[[], Plugin]] = {}
    points = importlib.metadata.entry_points(group="calkit")
    for point in sorted(
        points, key=lambda point: (not point.value.startswith("calkit_plugins."), point.name)
    ):
        name = point.value if point.name in loaders else point.name

        def load(name: str = name, point: importlib.metadata.EntryPoint = point) -> Plugin:
            with blaming(name, "to load"):
                return Plugin(name, point.load(), point)

        loaders[name] = load
    return loaders


def load_plugin(source: Any) -> Plugin:
    """`source` is the path of a .py file, the name of a module, or a module or object with hooks."""
    if not isinstance(source, str | os.PathLike):
        hooks = source() if isinstance(source, type) else source
        return Plugin(getattr(source, "__name__", type(source).__name__), hooks)
    name = os.fspath(source)
    if name.endswith(".py") or os.sep in name:
        return Plugin(name, _run_file(Path(name).expanduser()))
    with blaming(name, "to load"):
        # A command has no working directory on its import path, but `-p mine` should find ./mine.py.
        if Path(f"{name}.py").is_file() and importlib.util.find_spec(name) is None:
            return Plugin(name, _run_file(Path(f"{name}.py")))
        return Plugin(name, importlib.import_module(name))


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise PluginError(f"There is no plugin file {path}.")
    # The content is part of the name, so an edited file is run anew and an unchanged one only once.
    name = f"calkit_plugin_{_digest([path])}_{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        try:
            with blaming(str(path), "to load"):
                exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        except PluginError:
            del sys.modules[name]
            raise
    return sys.modules[name]
