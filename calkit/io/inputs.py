"""What the files of one job hold, and what a saved calibrator remembers of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.io.formats.cells import Cells
from calkit.io.join import Nodes
from calkit.io.roles.columns import Rows
from calkit.io.roles.decisions import Decisions


class Layout(msgspec.Struct):
    """Later files are matched to these names. Each is None where the columns had none."""

    class_names: list[str] | None = None
    score_columns: list[str] | None = None
    feature_columns: list[str] | None = None
    has_edges: bool = False
    directed: bool = False
    node_type: str | None = None  # None unless the graph had types
    relations: list[tuple[str, str, str]] = []
    edge_weights: list[str] = []  # what the edge files' weight= named

    def as_metadata(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> "Layout":
        try:
            return msgspec.convert(metadata, Layout)
        except msgspec.ValidationError as error:
            raise InputError(f"its metadata is damaged: {error}.") from error


@dataclass
class Inputs:
    """Tensors with a row per node, and None for the files not given. Node i has the id `nodes.ids[i]`.

    With a file of pairs, the rows and `nodes` are those pairs, and `pairs` has their ends in the graph.
    """

    nodes: Nodes = field(default_factory=lambda: Nodes(0, ""))
    logits: Tensor | None = None
    probs: Tensor | None = None
    labels: Tensor | None = None
    known: Tensor | None = None
    graph: Graph | None = None
    pairs: Tensor | None = None
    pair_ids: list[Cells] | None = None  # the two ends as the file names them
    calibration: Tensor | None = None
    train: Tensor | None = None
    test: Tensor | None = None
    held_out: Tensor | None = None
    decisions: Decisions | None = None
    weights: Tensor | None = None  # NaN where the file has none
    groups: np.ndarray | None = None  # names; "" where the file has none
    class_names: list[str] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)
    row_order: np.ndarray = field(default_factory=lambda: np.arange(0))  # the node in each row of the scores
    summary: list[str] = field(default_factory=list)  # a line per file, on what was read from it

    @property
    def classes(self) -> int:
        return len(self.class_names)

    def to(self, device: torch.device | str) -> "Inputs":
        movable = {name: value for name, value in vars(self).items() if isinstance(value, Tensor | Graph)}
        return replace(self, **{name: value.to(device) for name, value in movable.items()})  # type: ignore[arg-type]

    def grow(self, nodes: Nodes) -> None:
        """Take on more nodes, which have no labels."""
        for role in ("labels", "known"):
            if (labels := getattr(self, role)) is not None and nodes is not self.nodes:
                setattr(self, role, torch.from_numpy(nodes.spread(Rows(labels.numpy(), self.nodes.ids), -1)))
        self.nodes = nodes

    def require_labels(self, nodes: Tensor, advice: str = "") -> None:
        """Refuse nodes without a label, by their ids. With several labels per item, any may be missing."""
        labels = self.known if self.labels is None else self.labels
        if labels is not None and labels.ndim == 1 and len(bare := nodes[labels[nodes] < 0]):
            others = f", nor have {len(bare) - 1} more" if len(bare) > 1 else ""
            raise InputError(
                f"the {self.nodes.kind} {self.nodes.name(int(bare[0]))!r} has no label{others}.{advice}"
            )
