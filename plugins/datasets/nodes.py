"""Graphs with a label for each node. `calkit.data` loads only when one of them is asked for."""

from pathlib import Path
from typing import Any, NamedTuple

import calkit


class Sizes(NamedTuple):
    nodes: int
    edges: int
    features: int
    classes: int
    noise: float


GENERATED = {
    "generated": Sizes(10_000, 60_000, 32, 6, noise=0.03),
    "generated-arxiv": Sizes(169_343, 2_315_598, 128, 40, noise=0.22),
    "generated-reddit": Sizes(232_965, 114_615_892, 602, 41, noise=0.06),
}


class Named:
    rows = "node"

    def __init__(self, name: str) -> None:
        self.name = name


class Generated(Named):
    """A generated graph, which shows time and memory but not the quality of a method."""

    def __call__(self) -> "calkit.data.Dataset":
        sizes, is_large = GENERATED[self.name]._asdict(), self.name != "generated"
        return calkit.data.generate_dataset(**sizes, name=self.name, cache=is_large)


class Published(Named):
    """One of the GETS paper's graphs, from $CALKIT_DATA or else downloaded."""

    def __call__(self, protocol: str = "standard", directed: bool = False) -> "calkit.data.Dataset":
        local = (path for path in calkit.data.local_places() if path.name.lower() == f"{self.name}.npz")
        return calkit.data.read_published(self.name, next(local, None), protocol, directed)


class Npz:
    """An .npz file in the layout of gnn-benchmark."""

    rows = "node"

    def name_at(self, path: Path) -> str | None:
        return path.stem if path.suffix.lower() == ".npz" and path.is_file() else None

    def __call__(
        self, path: str, protocol: str = "standard", directed: bool = False
    ) -> "calkit.data.Dataset":
        return calkit.data.read_dataset(path, protocol, directed)


@calkit.hookimpl
def calkit_datasets() -> dict[str, Any]:
    named = [*map(Generated, GENERATED), *map(Published, calkit.PAPER_DATASETS)]
    return {each.name: each for each in named} | {"npz": Npz()}
