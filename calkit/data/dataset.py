"""A graph with a label per node."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from calkit.data.splits import Split, random_split
from calkit.graph import Graph
from calkit.task import Task


@dataclass(frozen=True)
class Dataset:
    """`labels` is int64 [N], with -1 where unknown.

    `masks` holds the published splits, if there are any: "train", "val" and "test", each [splits, N].
    """

    name: str
    graph: Graph
    labels: Tensor
    classes: int
    generated: bool = False
    masks: dict[str, Tensor] = field(default_factory=dict)
    paper_name: str | None = None  # which of the GETS paper's graphs it is, if any
    # What a set of graphs has, and a single graph lacks.
    sizes: ClassVar[None] = None
    other_resolution: ClassVar[None] = None

    @property
    def task(self) -> Task:
        return Task.of(self.labels.ndim == 2)

    def to(self, device: torch.device | str) -> "Dataset":
        """With the graph on `device`."""
        return self if self.graph is None else replace(self, graph=self.graph.to(device))

    @property
    def degrees(self) -> Tensor | None:
        return None if self.graph is None else self.graph.in_degree

    def usual_split(self, seed: int) -> Split:
        return random_split(self.labels, seed)

    def around(self, items: Tensor) -> tuple["Dataset", Tensor]:
        """The data that it takes to classify `items`, and their numbers in it."""
        return self, items
