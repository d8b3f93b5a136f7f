"""A sample of the calibration nodes with all that they read, for epochs that do not grow with the graph."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.calibration.problem import Problem
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.ops.csr import Csr

SAMPLE = 4000  # calibration nodes


def around_a_sample(problem: Problem, module: Module, hops: int) -> Problem:
    """At its calibration nodes, a module that reads so many `hops` gives what it gives on the whole graph."""
    rows = problem.calibration[torch.randperm(len(problem.calibration))[:SAMPLE].sort().values]
    graph, nodes = _within(problem.context.graph, rows, hops)
    context = _PartContext(problem.context, graph, nodes, _of_whole_graph(problem.context, module, rows))
    weights = None if problem.given_weights is None else problem.given_weights[nodes]
    part = replace(problem, context=context, labels=problem.labels[nodes], given_weights=weights)
    return replace(part, calibration=_among(rows, nodes), train=_among(problem.train, nodes))


def _among(chosen: Tensor, nodes: Tensor) -> Tensor:
    return torch.isin(nodes, chosen).nonzero()[:, 0]


def _within(graph: Graph, rows: Tensor, hops: int) -> tuple[Graph, Tensor]:
    """The farthest nodes have no edges into them, but every node has its true degrees."""
    inner, nodes = rows[:0], rows
    for _ in range(hops):
        reached = torch.zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, nodes, True)
        reached[graph.adjacency.select(nodes).indices] = True
        inner, nodes = nodes, reached.nonzero()[:, 0]
    edges = graph.adjacency.select(inner, nodes)
    offsets = edges.offsets[torch.searchsorted(_among(inner, nodes), torch.arange(len(nodes) + 1))]
    features = graph.features
    if features is not None:
        features = features.select(nodes) if isinstance(features, Csr) else features[nodes]
    part = Graph._of(Csr(offsets, edges.indices, len(nodes), edges.values), features)
    vars(part).update(in_degree=graph.in_degree[nodes], out_degree=graph.out_degree[nodes])
    return part, nodes


class _PartContext(Context):
    """The `nodes` of a `whole` context, on a graph of their own. `kept` is from its `of_whole_graph`."""

    def __init__(self, whole: Context, graph: Graph, nodes: Tensor, kept: Mapping[str, Tensor]) -> None:
        given: dict[str, Any] = whole._given
        train = None if given["train"] is None else _among(given["train"], nodes)
        super().__init__(
            graph, whole.logits[nodes], train, None if given["known"] is None else given["known"][nodes]
        )
        self.reads, self._nodes, self._of_whole = whole.reads, nodes, kept

    def of_whole_graph(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        values = self._of_whole[name]
        return values[self._nodes] if values.ndim else values


@torch.no_grad()
def _of_whole_graph(context: Context, module: Module, rows: Tensor) -> dict[str, Tensor]:
    """What the module reads from farther away. A copy of the context has none of it in its cache."""
    fresh = copy.copy(context)
    fresh.kept = {}
    module.eval()(Batch(fresh, rows))
    return fresh.kept
