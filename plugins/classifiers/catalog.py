"""The classifiers' names and options. The defaults gave the best validation accuracy of those tried."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

import calkit
from calkit import Count, Depth, Graph, NonNegative, Positive, Rate, Width
from calkit_plugins import classifiers
from calkit_plugins.classifiers.presets import PRESETS


class NodeClassifier(calkit.Classifier):
    hidden: Width = 64
    dropout: Rate = 0.5
    standardize: bool = True

    @property
    def widths(self) -> list[int]:
        return [self.hidden]


class GCN(NodeClassifier):
    """Graph convolutions (Kipf and Welling 2017)."""

    layers: Depth = 2
    batch_norm: bool = False
    dropout: Rate = 0.7
    lr: Positive = 0.03
    weight_decay: NonNegative = 2e-5

    presets = PRESETS
    on_graphs, on_pairs = "pooled_gcn", "dot_gcn"

    def validate(self) -> None:
        if self.layers < 2:
            raise calkit.InputError(f"{self.name} needs at least 2 layers.")

    @property
    def widths(self) -> list[int]:
        return [self.hidden] * (self.layers - 1)

    def build(self, graph: Graph, classes: int) -> Module:
        return classifiers.networks.GCN(graph, classes, self, self.layers, self.batch_norm)


class DotGCN(GCN):
    """For links: graph convolutions, and the dot product of two nodes' outputs (Kipf and Welling 2016)."""

    dropout: Rate = 0.0
    max_epochs: Count = 200
    patience: Count | None = 30
    lr: Positive = 3e-3
    weight_decay: NonNegative = 0.0

    rows = "pair"
    presets: ClassVar = {}


class GAT(NodeClassifier):
    """Graph attention (Velickovic et al. 2018)."""

    dropout: Rate = 0.6
    weight_decay: NonNegative = 1e-4

    presets = PRESETS
    HEADS: ClassVar[int] = 8

    def validate(self) -> None:
        if self.hidden % self.HEADS and not self.released:
            raise calkit.InputError(
                f"The {self.HEADS} heads of {self.name} cannot share hidden={self.hidden}."
            )

    def build(self, graph: Graph, classes: int) -> Module:
        if self.released:
            return classifiers.released.GAT(graph, classes, self)
        return classifiers.networks.GAT(graph, classes, self, self.HEADS)


class GIN(NodeClassifier):
    """The graph isomorphism network (Xu et al. 2019)."""

    weight_decay: NonNegative = 1e-4

    presets = PRESETS

    def build(self, graph: Graph, classes: int) -> Module:
        if self.released:
            shape = PRESETS[str(self.preset)]
            return classifiers.released.GIN(graph, classes, self, shape["layers"], shape["batch_norm"])
        return classifiers.networks.GIN(graph, classes, self)


class SAGE(NodeClassifier):
    """GraphSAGE with the neighbours' mean (Hamilton et al. 2017)."""

    def build(self, graph: Graph, classes: int) -> Module:
        return classifiers.networks.SAGE(graph, classes, self)


class APPNP(NodeClassifier):
    """A perceptron whose logits spread by personalised PageRank (Gasteiger et al. 2019)."""

    hops: Depth = 10
    teleport: Rate = 0.1
    dropout: Rate = 0.7
    lr: Positive = 0.03
    weight_decay: NonNegative = 2e-5

    def build(self, graph: Graph, classes: int) -> Module:
        return classifiers.networks.APPNP(graph, classes, self, self.hops, self.teleport)


class ResGCN(NodeClassifier):
    """Graph convolutions with learned skips and layer norm (Luo et al. 2024)."""

    def build(self, graph: Graph, classes: int) -> Module:
        return classifiers.networks.ResGCN(graph, classes, self)


class PooledGCN(calkit.Classifier):
    """For whole graphs: four graph convolutions, max and mean pooling, and a linear map."""

    standardize: bool = True
    max_epochs: Count = 100
    patience: Count | None = None
    lr: Positive = 3e-3
    weight_decay: NonNegative = 0.0

    rows = "graph"
    # The abstract's rate suits CelebA's 2,500 steps an epoch; a thousand graphs stay untrained at it.
    presets: ClassVar = {"paper/maxent": {"lr": 1e-4, "standardize": False}}

    def build_pooled(self, features: Tensor, classes: int) -> Module:
        network = classifiers.pooled.PooledGCN(features.shape[1], classes)
        if self.standardize:
            network.standardise(features)
        return network


@calkit.hookimpl
def calkit_classifiers() -> dict[str, Any]:
    on_nodes = {"gcn": GCN, "gat": GAT, "gin": GIN, "sage": SAGE, "appnp": APPNP, "resgcn": ResGCN}
    return on_nodes | {"pooled_gcn": PooledGCN, "dot_gcn": DotGCN}
