"""A classifier plugin: how to build a network, and the options of its training."""

from typing import ClassVar

from torch import Tensor
from torch.nn import Module

from calkit.graph import Graph
from calkit.paper import is_released
from calkit.registry.configurable import Configurable
from calkit.registry.options import Count, NonNegative, Positive
from calkit.task import Rows


class Classifier(Configurable):
    """A subclass adds `build`, and its own options as fields. calkit trains it with Adam."""

    max_epochs: Count = 1000
    patience: Count | None = 50
    lr: Positive = 0.01
    weight_decay: NonNegative = 5e-4
    preset: str | None = None

    plugin_kind: ClassVar[str] = "classifier"
    rows: ClassVar[Rows] = "node"  # with "graph" it classifies whole graphs, and adds `build_pooled` instead
    on_graphs: ClassVar[str | None] = None  # the classifier that its name stands for on a set of graphs
    # Likewise on links, where `build` is asked for embeddings that are as wide as the last of `widths`.
    on_pairs: ClassVar[str | None] = None

    def build(self, graph: Graph, classes: int) -> Module:
        """A new, untrained PyG model or `calkit.classifiers.Network`, which gives [N, classes] logits."""
        raise NotImplementedError(f"{self.name} must define build(graph, classes).")

    def build_pooled(self, features: Tensor, classes: int) -> Module:
        """A new, untrained model with a row of logits per graph. `features` are the training graphs'."""
        raise NotImplementedError(f"{self.name} must define build_pooled(features, classes).")

    @property
    def widths(self) -> list[int]:
        """About the hidden layers' widths, from which the memory that training needs is estimated."""
        return [64]

    @property
    def released(self) -> bool:
        """Whether the preset asks for the behaviour of a paper's released code."""
        return is_released(self.preset)
