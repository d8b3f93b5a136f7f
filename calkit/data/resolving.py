"""The one resolver of datasets: from a name or a path to the plugin that supplies it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from calkit.data.dataset import Dataset
from calkit.errors import InputError, PluginError, suggest
from calkit.paper import PROTOCOLS
from calkit.registry import Registry, registry_with
from calkit.registry.entries import Entry
from calkit.registry.options import REQUIRED
from calkit.task import Rows, Task
from calkit.utils.files import blaming

_LOADERS = {"node": "calkit.data.load_dataset", "graph": "calkit.collections.load_collection"}


class Resolved(NamedTuple):
    """A dataset plugin and its options. Nothing has been read yet."""

    registry: Registry
    entry: Entry
    options: dict[str, Any]

    def load(self, protocol: str = "standard", directed: bool = False) -> Any:
        """A `Dataset` or a `GraphSet`."""
        if protocol not in PROTOCOLS:
            raise InputError(f"protocol must be 'standard' or 'paper', but it is {protocol!r}.")
        name, offered = self.entry.name, {"protocol": protocol, "directed": directed}
        made = self.registry.create("dataset", name, offered=offered, given=self.options)
        if isinstance(made, Dataset):
            return made.checked()
        if isinstance(getattr(made, "task", None), Task):
            return made
        if not hasattr(made, "num_node_features"):  # which PyG's graphs and datasets both have
            raise PluginError(
                f"The dataset {name} must be a calkit.data.Dataset, a calkit.collections.GraphSet "
                f"or a PyG graph, not {type(made).__name__}."
            )
        return Dataset.from_pyg(made, name=name, directed=directed)

    def load_as(self, rows: Rows, protocol: str = "standard", directed: bool = False) -> Any:
        """A factory that states its `rows` is refused before it downloads anything."""
        self._require_rows(getattr(self.entry.factory, "rows", rows), rows)
        data = self.load(protocol, directed)
        self._require_rows(data.task.rows, rows)
        return data

    def _require_rows(self, rows: Rows, wanted: Rows) -> None:
        if rows != wanted:
            name = self.options.get("path", self.entry.name)
            raise InputError(f"The dataset {name} has a label for each {rows}: use {_LOADERS[rows]}.")


def load_dataset(
    name_or_path: str | Path,
    protocol: str = "standard",
    directed: bool = False,
    *,
    plugins: Iterable[Any] = (),
) -> Dataset:
    """A graph with a label per node: a registered name, a file, or a file's name in $CALKIT_DATA.

    Edges are symmetrised unless `directed`. `protocol="paper"` preprocesses as the released GETS code does.
    """
    return resolve(registry_with(plugins), name_or_path).load_as("node", protocol, directed)


def resolve(registry: Registry, name_or_path: str | Path) -> Resolved:
    """A registered name comes first, then one in $CALKIT_DATA, and then a path."""
    text, path = str(name_or_path), Path(name_or_path).expanduser()
    name, colon, options = text.partition(":")
    entries = [entry for entry in registry.entries("dataset") if colon or not _needs_path(entry)]
    if entry := _best_match(name, [(entry.name, entry) for entry in entries]):
        return Resolved(registry, *registry.prepare("dataset", entry.name + colon + options))
    with blaming(text):
        is_bare = path.name == text and not path.is_file()
        local = list(_local_datasets(registry)) if is_bare else []
        if found := _best_match(text, local) or next((each for _, each in _readings(registry, path)), None):
            return found
        exists = path.exists()
    if exists:
        formats = " ".join(f"{entry.name}: {entry.summary}" for entry in _readers(registry))
        raise InputError(f"{text} is no dataset in any of the formats. {formats}")
    if path.suffix or not is_bare:
        raise InputError(f"The dataset file {text} does not exist, or is not a file.")
    names = sorted({entry.name for entry in entries} | {name for name, _ in local})
    raise InputError(
        f"There is no dataset {text!r}.{suggest(text, names)} Give a path, supply its plugin with -p, "
        f"or choose from: {', '.join(names)}."
    )


def local_places() -> list[Path]:
    """What lies in $CALKIT_DATA and in its folder raw: files first, and those of the top folder first."""
    root = os.environ.get("CALKIT_DATA")
    found = (
        [path for glob in ("*", "raw/*") for path in sorted(Path(root).expanduser().glob(glob))]
        if root
        else []
    )
    return sorted(found, key=Path.is_dir)


def _best_match[Value](name: str, named: list[tuple[str, Value]]) -> Value | None:
    """The first of that name or, failing that, of that name in another letter case."""
    alike = [pair for pair in named if pair[0].lower() == name.lower()]
    return min(alike, key=lambda pair: pair[0] != name)[1] if alike else None


def _needs_path(entry: Entry) -> bool:
    return "path" in entry.options and entry.options["path"].default is REQUIRED


def _readers(registry: Registry) -> list[Entry]:
    """The plugin that was loaded last comes first, so that a user's reader beats a built-in one."""
    order = [plugin.name for plugin in reversed(registry.plugins)]
    readers = [entry for entry in registry.entries("dataset") if hasattr(entry.factory, "name_at")]
    return sorted(readers, key=lambda entry: order.index(entry.origin))


def _readings(registry: Registry, path: Path) -> Iterator[tuple[str, Resolved]]:
    for entry in _readers(registry):
        if path.exists() and (name := entry.factory.name_at(path)):  # type: ignore[attr-defined]
            yield name, Resolved(registry, entry, {"path": str(path)})


def _local_datasets(registry: Registry) -> Iterator[tuple[str, Resolved]]:
    for path in local_places():
        for name, resolved in _readings(registry, path):
            yield name, resolved
            if path.is_dir():
                yield path.name, resolved
