"""Many small graphs, stored as one graph whose nodes are numbered graph by graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from calkit.collections.blocks import cut_blocks
from calkit.data.splits import Split, random_split
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.ops.csr import Csr
from calkit.task import Task
from calkit.utils import checks

GRAPH_CUTS = (0.6, 0.8)  # where the training and the calibration graphs end


@dataclass(frozen=True, eq=False)
class GraphSet:
    """Graph g has the nodes `offsets[g]` to `offsets[g + 1] - 1` of `graph`.

    `labels` is int64 [G], or [G, L] with 0 and 1 for a multi-label task; -1 marks a missing label.
    `partition` is the published split, and `other_resolution` the same items with other nodes.
    """

    graph: Graph
    offsets: Tensor
    labels: Tensor
    class_names: tuple[str, ...]
    name: str = "graphs"
    partition: Split | None = None
    other_resolution: "GraphSet | None" = None
    generated: ClassVar[bool] = False

    @classmethod
    def from_graphs(
        cls,
        graphs: Iterable[tuple[Any, Any]],
        labels: Any,
        *,
        multilabel: bool = False,
        class_names: Sequence[str] | None = None,
        name: str = "graphs",
    ) -> "GraphSet":
        """From an (edge_index, features) pair per graph. A graph without features gives its node count."""
        parts = [_checked_graph(number, *pair) for number, pair in enumerate(graphs)]
        if not parts:
            raise InputError("graphs is empty.")
        edges, features = zip(*parts, strict=True)
        if odd := next((i for i, x in enumerate(features) if x.shape[1] != features[0].shape[1]), None):
            widths = features[odd].shape[1], features[0].shape[1]
            raise InputError(f"Graph {odd} has {widths[0]} features, but graph 0 has {widths[1]}.")
        offsets = np.cumsum([0, *map(len, features)])
        edge_index = np.hstack(edges) + np.repeat(offsets[:-1], [part.shape[1] for part in edges])
        graph = Graph(edge_index, int(offsets[-1]), np.vstack(features) if features[0].size else None)
        labels, class_names = _checked_labels(labels, len(parts), multilabel, class_names)
        return cls(graph, torch.from_numpy(offsets), labels, class_names, name)

    @classmethod
    def from_pyg(
        cls, dataset: Iterable[Any], *, multilabel: bool = False, name: str = "graphs"
    ) -> "GraphSet":
        """From a PyG dataset or a list of `Data`, each with `edge_index`, `y` and perhaps `x`."""
        graphs = list(dataset)
        labels = [checks.as_tensor(data.y, f"y of graph {i}").flatten() for i, data in enumerate(graphs)]
        if len({len(y) for y in labels}) != 1:
            raise InputError(
                "A graph-level dataset has one graph or more, with the same number of labels each."
            )
        pairs = ((data.edge_index, data.num_nodes if data.x is None else data.x) for data in graphs)
        return cls.from_graphs(pairs, torch.stack(labels).cpu(), multilabel=multilabel, name=name)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def task(self) -> Task:
        return Task.of(self.labels.ndim == 2, "graph")

    @property
    def sizes(self) -> Tensor:
        return self.offsets.diff()

    @property
    def degrees(self) -> Tensor:
        """Each graph's mean degree."""
        return self.graph.adjacency.offsets[self.offsets].diff().double() / self.sizes

    def usual_split(self, seed: int) -> Split:
        return self.partition or random_split(self.labels, seed, GRAPH_CUTS)

    def around(self, items: Tensor) -> tuple["GraphSet", Tensor]:
        """The data that it takes to classify `items`, and their numbers in it."""
        return self.subset(items), torch.arange(len(items))

    def to(self, device: torch.device | str) -> "GraphSet":
        """The graphs and labels on `device`. The partition and the other resolution stay where they are."""
        graph = self.graph.to(device)
        return replace(self, graph=graph, offsets=self.offsets.to(device), labels=self.labels.to(device))

    def subset(self, items: Any) -> "GraphSet":
        """The graphs that a mask or indices select, in rising order."""
        items = checks.as_nodes(items, len(self), "items").to(self.offsets.device)
        nodes, offsets, edges = self.cut(items)
        features = self.graph.features
        if features is not None:
            features = features.select(nodes) if isinstance(features, Csr) else features[nodes]
        graph = Graph.from_csr(edges.offsets, edges.indices, features, self_loops=False)
        return GraphSet(graph, offsets, self.labels[items], self.class_names, self.name)

    def cut(self, items: Tensor) -> tuple[Tensor, Tensor, Csr]:
        """The nodes of these graphs, their offsets, and their GCN-weighted adjacency."""
        return cut_blocks(self.graph, self.offsets[items], self.offsets[items + 1])


def _checked_graph(number: int, edge_index: Any, features: Any) -> tuple[np.ndarray, np.ndarray]:
    edges = checks.as_integers(edge_index, f"edge_index of graph {number}").cpu().numpy()
    if isinstance(features, int | np.integer):
        features = np.empty((max(int(features), 0), 0))
    features = checks.as_tensor(features, f"features of graph {number}").float().cpu().numpy()
    features = features[:, None] if features.ndim == 1 else features
    if features.ndim != 2 or not len(features):
        raise InputError(
            f"Graph {number} needs features [nodes, F] for one node or more, not {[*features.shape]}."
        )
    if not edges.size:
        return np.empty((2, 0), np.int32), features
    if edges.ndim != 2 or len(edges) != 2:
        raise InputError(f"edge_index of graph {number} must be [2, edges], not {list(edges.shape)}.")
    if edges.min() < 0 or edges.max() >= len(features):
        node = edges.min() if edges.min() < 0 else edges.max()
        raise InputError(
            f"Graph {number} has an edge to node {node}, but it has {len(features)} nodes, from 0."
        )
    return edges, features


def _checked_labels(
    labels: Any, count: int, multilabel: bool, names: Sequence[str] | None
) -> tuple[Tensor, tuple[str, ...]]:
    table = checks.as_tensor(labels, "labels").cpu()
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or len(table) != count or (table.shape[1] != 1 and not multilabel):
        raise InputError(
            f"labels has the shape {list(table.shape)}, but there are {count} graphs with one label each. "
            "For a row of labels per graph pass multilabel=True."
        )
    table = checks.as_integers(table.double().nan_to_num(-1), "labels")
    classes = len(names) if names else table.shape[1] if multilabel else max(int(table.max()) + 1, 2)
    checks.require_within(classes, checks.MAX_CLASSES, "classes")
    if multilabel:
        table = checks.as_label_table(table, None, count, classes)
    else:
        table = checks.as_known(table, count, classes)
    return table, tuple(names or map(str, range(classes)))
