"""Finds plugins: installed ones, files, modules and objects."""

import importlib
import importlib.metadata
import os
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from calkit.errors import PluginError
from calkit.registry.kinds import KINDS, Factories, hookimpl
from calkit.registry.plugin_errors import blaming


@dataclass(frozen=True, eq=False)
class Plugin:
    """`hooks` is the module or object with the hook functions. With `replaces` it may take others' names."""

    name: str
    hooks: Any
    entry_point: importlib.metadata.EntryPoint | None = None
    replaces: bool = False

    @property
    def file(self) -> Path | None:
        file = getattr(self.hooks, "__file__", None) if isinstance(self.hooks, ModuleType) else None
        return Path(file) if file else None

    @property
    def source(self) -> Any:
        """What `load_plugin` takes to load it again, in any working directory."""
        if not self.file:
            return self.hooks
        return self.file if hasattr(self.hooks, "__digest__") else self.hooks.__name__

    def is_same_as(self, other: "Plugin") -> bool:
        """A source file and its installed copy are one plugin."""
        if self.hooks is other.hooks or not (self.file and other.file):
            return self.hooks is other.hooks
        same_name = _stem(self.file) == _stem(other.file)
        return same_name and self._content(self.file) == other._content(other.file)

    def _content(self, file: Path) -> str:
        """A hash of the file. If calkit ran it, that is of what was run, which the file may no longer be."""
        return getattr(self.hooks, "__digest__", None) or _digest([file])

    def describe(self) -> dict[str, str | None]:
        """`digest` is a hash of the plugin's file or, if it is in a package, of that whole package.

        Nothing shows that a plugin without a file is unchanged, so its digest is new every time.
        """
        distribution = self.entry_point.dist if self.entry_point else None
        digest = uuid.uuid4().hex
        if self.file:
            files = _package_files(self.hooks)
            digest = _digest(files) if files else self._content(self.file)
        return {
            "name": self.name,
            "package": f"{distribution.name} {distribution.version}" if distribution else None,
            "digest": digest,
        }


def _stem(file: Path) -> str:
    return file.parent.name if file.stem == "__init__" else file.stem


def _package_files(module: ModuleType) -> list[Path]:
    folders = getattr(sys.modules.get(module.__name__.partition(".")[0]), "__path__", ())
    return [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]


def _digest(files: list[Path]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files if file.is_file()))


def installed_plugins() -> dict[str, Callable[[], Plugin]]:
    """A loader for each entry point of the group `calkit`, calkit's own first."""
    loaders: dict[str, Callable[[], Plugin]] = {}
    points = importlib.metadata.entry_points(group="calkit")
    for point in sorted(points, key=lambda p: (not p.value.startswith("calkit_plugins."), p.name)):
        name = point.value if point.name in loaders else point.name
        loaders[name] = partial(_load_installed, name, point)
    return loaders


def _load_installed(name: str, point: importlib.metadata.EntryPoint) -> Plugin:
    with blaming(name, "to load"):
        return Plugin(name, _instance(point.load()), point)


def load_plugin(source: Any) -> Plugin:
    """`source` is the path of a .py file, the name of a module, or a module, class or object with hooks."""
    is_text = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_text else getattr(source, "__name__", type(source).__name__)
    with blaming(name, "to load"):
        if not is_text:
            return Plugin(name, _instance(source))
        if name.endswith(".py") or os.sep in name:
            return Plugin(name, _run_file(Path(name).expanduser()))
        # A command has no working directory on its import path, but `-p mine` should find ./mine.py.
        top = name.partition(".")[0]
        if Path(f"{top}.py").is_file() or Path(top).is_dir():
            _make_importable(Path.cwd())
        return Plugin(name, importlib.import_module(name))


def plugin_of(name: str, factories: Mapping[str, Factories]) -> Plugin:
    """A plugin that announces `factories[kind]`."""
    hooks = ModuleType(name)
    for kind, named in factories.items():
        setattr(hooks, KINDS[kind].hook, hookimpl(lambda named=dict(named): named))
    return Plugin(name, hooks)


def _instance(hooks: Any) -> Any:
    return hooks() if isinstance(hooks, type) else hooks


def _make_importable(folder: Path) -> None:
    """Last on the path, so that nothing in the folder hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise PluginError(f"There is no plugin file {path}.")
    # The content is part of the name, so an edited file is run anew and an unchanged one only once.
    digest = _digest([path])
    name = f"calkit_plugin_{digest}_{path.stem.replace('.', '_')}"
    is_new = name not in sys.modules
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(__file__=str(path.resolve()), __digest__=digest)
    if is_new:
        _make_importable(path.resolve().parent)
        try:
            exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return module
