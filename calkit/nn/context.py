"""What a calibrator may know: the sizes that shape its weights, and the data that it is applied to."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import Pairs
from calkit.graph.types import Relation
from calkit.utils.caching import Caching
from calkit.utils.checks import MAX_NODES

_NO_GRAPH = "This calibrator needs a graph, but it was given None."


@dataclass(frozen=True)
class Shapes:
    """`features` is 0 on a graph without any. `outputs` is how many numbers an expert gives for each node.

    `max_degree` is the largest in-degree plus out-degree of the graph that is fitted, and 0 if there is none.
    With `pairs` the rows are pairs of nodes, and their graph is in `context.pairs`.
    """

    classes: int
    features: int = 0
    outputs: int = 1
    max_degree: int = 0
    relations: tuple[Relation, ...] = ()  # those of a typed graph's scored nodes
    pairs: bool = False

    @classmethod
    def of(cls, graph: Graph | None, classes: int, pairs: bool = False) -> "Shapes":
        if graph is None:
            return cls(classes, pairs=pairs)
        degree = min(math.ceil(graph.merged().degree.max()), 2 * MAX_NODES)
        relations = graph.types.paths if graph.types else ()
        return cls(classes, graph.num_features, max_degree=degree, relations=relations, pairs=pairs)


class Context(Caching):
    """The graph, the [N, K] float32 logits, and the nodes whose labels are known. Never change them.

    `context.cached(function)` computes an input once. `graph`, `train` and `known` are noted in `reads` when
    they are used, so that a calibrator asks its user for just what it needs; `missing` has the message for
    each that is not at hand. Where the rows are not nodes but `pairs` of them, there is no `graph`.
    """

    def __init__(
        self,
        graph: Graph | None,
        logits: Tensor,
        train: Tensor | None = None,
        known: Tensor | None = None,
        missing: Mapping[str, str] = {},
        pairs: Pairs | None = None,
    ) -> None:
        self.logits, self.has_graph = logits, graph is not None
        self.reads: set[str] = set()
        self.kept: dict[str, Tensor] | None = None  # see `Batch.keep`
        self._given = {"graph": graph, "train": train, "known": known, "pairs": pairs}
        self._missing = {
            "graph": _NO_GRAPH if pairs is None else "This calibrator is for nodes, but the rows are pairs.",
            "pairs": "This calibrator needs a graph and pairs of its nodes. Pass pairs= (--pairs).",
            **missing,
        }

    def _read(self, name: str, default: Callable[[], Any] | None = None) -> Any:
        self.reads.add(name)
        if self._given[name] is None:
            if default is None or name in self._missing:
                raise InputError(self._missing[name])
            self._given[name] = default()
        return self._given[name]

    def for_modules(self, edge_weights: bool = True) -> "Context":
        """With a row for the nodes of every type, after those that have logits; made once.

        Their labels are unknown, and their logits are their neighbours' mean.
        """
        graph = self._given["graph"]
        if not isinstance(graph, Graph):
            return self
        graph = graph if edge_weights else graph.without_weights()
        if graph.merged() is self._given["graph"]:
            return self
        return self.cached(lambda _: self._on_all_types(graph), key=(Context, edge_weights))

    def _on_all_types(self, graph: Graph) -> "Context":
        given: dict[str, Any] = self._given
        known = None if given["known"] is None else padded(given["known"], graph.merged().num_nodes, -1)
        context = Context(
            graph.merged(), graph.for_all_types(self.logits), given["train"], known, self._missing
        )
        context.reads = self.reads
        return context

    def of_whole_graph(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """compute(): a scalar, or a table with a row per node, that reads farther than the module's `hops`.

        Around a new node it is what `prepare` found, and the node's own row is the mean of its neighbours'.
        """
        values = compute()
        if self.kept is not None:
            self.kept[name] = values
        return values

    def adapt(self, module: Module) -> None:
        """Lets each part of `module` that has `adapt(context)` take its statistics from this data."""
        for part in module.modules():
            if adapt := getattr(part, "adapt", None):
                adapt(self)

    @property
    def graph(self) -> Graph:
        return self._read("graph")

    @property
    def pairs(self) -> Pairs:
        return self._read("pairs")

    @property
    def train(self) -> Tensor:
        """The sorted indices of the classifier's training nodes; empty if the user named none."""
        return self._read("train", lambda: self.logits.new_empty(0, dtype=torch.int64))

    @property
    def known(self) -> Tensor:
        """[N] labels, -1 where unknown. In `fit` these include the rows being fitted: hide each one's own."""
        return self._read("known", lambda: torch.full((len(self.logits),), -1, device=self.logits.device))


def padded(values: Tensor, length: int, filler: int) -> Tensor:
    return pad(values, (0, length - len(values)), value=filler)
