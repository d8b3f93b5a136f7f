"""A graph with a label per node."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from calkit.data.splits import Split, random_split
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.convert import is_hetero_data, is_pyg_data, labelled_nodes
from calkit.task import Task
from calkit.utils import checks

_PARTS = ("train", "val", "test")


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

    @classmethod
    def from_pyg(
        cls, data: Any, *, name: str = "graph", directed: bool = False, node_type: str | None = None
    ) -> "Dataset":
        """From a PyG `Data` or `HeteroData` with the nodes' labels in `y`, or a dataset that has just one."""
        whole = data if is_pyg_data(data) or is_hetero_data(data) or len(data) != 1 else data[0]
        node_type, data = labelled_nodes(whole, node_type)
        if not (is_pyg_data(whole) or is_hetero_data(whole)) or getattr(data, "y", None) is None:
            raise InputError(
                f"{name} must be one graph with the nodes' labels in y. For a set of graphs, "
                "use calkit.collections.GraphSet.from_pyg."
            )
        labels = checks.as_integers(data.y.double().nan_to_num(-1), "y").squeeze(-1)
        classes = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
        # PyG has a column for each split.
        masks = {part: data[f"{part}_mask"].t() for part in _PARTS if f"{part}_mask" in data}
        graph = Graph.from_pyg(whole, node_type=node_type, undirected=not directed)
        return cls(name, graph, labels, classes, masks=masks if len(masks) == len(_PARTS) else {}).checked()

    def checked(self) -> "Dataset":
        """With labels and masks as tensors on the CPU, once they are known to fit the graph."""
        if not isinstance(self.graph, Graph):
            raise InputError(
                f"The graph of {self.name} must be a calkit.Graph, not {type(self.graph).__name__}."
            )
        nodes, labels = self.graph.num_nodes, checks.as_tensor(self.labels, "labels").cpu()
        if labels.ndim == 2 and labels.shape[1] == self.classes:
            labels = checks.as_label_table(labels, None, nodes, self.classes)
        else:
            labels = checks.as_known(labels, nodes, self.classes, "labels")
        masks = {
            part: torch.atleast_2d(checks.as_tensor(mask, part).cpu()) for part, mask in self.masks.items()
        }
        for part, mask in masks.items():
            if mask.shape[1:] != (nodes,):
                raise InputError(f"The {part} mask has the shape {[*mask.shape]}, not [splits, {nodes}].")
        return replace(self, labels=labels, masks={part: mask.bool() for part, mask in masks.items()})

    @property
    def task(self) -> Task:
        return Task.of(self.labels.ndim == 2)

    def to(self, device: torch.device | str) -> "Dataset":
        """With the graph on `device`."""
        return self if self.graph is None else replace(self, graph=self.graph.to(device))

    @property
    def degrees(self) -> Tensor | None:
        return None if self.graph is None else self.graph.connections

    def usual_split(self, seed: int) -> Split:
        return random_split(self.labels, seed)

    def around(self, items: Tensor) -> tuple["Dataset", Tensor]:
        """The data that it takes to classify `items`, and their numbers in it."""
        return self, items
