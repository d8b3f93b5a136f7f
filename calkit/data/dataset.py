"""A graph with a label per node."""

from dataclasses import dataclass, field

from torch import Tensor

from calkit.graph import Graph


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
