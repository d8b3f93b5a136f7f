"""The arguments of a fit, checked once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from calkit.calibration.problem import Problem
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import Pairs
from calkit.nn.context import Context
from calkit.task import Task
from calkit.utils import checks, frames
from calkit.utils.torch_state import plain_torch

_LARGEST_MEAN_WEIGHT = 1e6  # keeps sums finite in float32; no ridge counts beside it


@dataclass(frozen=True)
class Examples:
    """The checked arguments of a fit. `labels` has a row for each node, with -1 where it is not given.

    If the rows are pairs of nodes, `graph` is None, and any graph is in `pairs`.
    """

    task: Task
    graph: Graph | None
    logits: Tensor
    labels: Tensor
    calibration: Tensor
    train: Tensor
    weights: Tensor | None
    pairs: Pairs | None = None

    @classmethod
    def of(
        cls,
        task: Task,
        graph: Any,
        logits: Any,
        probs: Any,
        labels: Any,
        calibration: Any,
        train: Any,
        weights: Any,
        pairs: Any = None,
    ) -> "Examples":
        given = logits if probs is None else probs
        labels, weights = frames.aligned(given, labels=labels, weights=weights)
        calibration, train = frames.aligned_nodes(given, calibration=calibration, train=train)
        scores = task.read_scores(logits, probs)
        (n, classes), device = scores.shape, scores.device
        with plain_torch(device):
            # A graph keeps products of a tensor while that object lives, and the caller's may be refilled.
            scores = checks.as_tensor(scores, "logits").float().detach()
            calibration = checks.as_nodes(calibration, n, "calibration").to(device)
            if train is None:
                train = calibration[:0]
            else:
                train = checks.as_nodes(train, n, "train", allow_empty=True).to(device)
                checks.require_disjoint(calibration=calibration, train=train)
            if weights is not None:
                calibration, weights = _weighted(calibration, weights, n)
            rows = torch.cat([calibration, train])
            read = task.read_labels(labels, rows, n, classes).to(device)
            known = read.new_full((n, *read.shape[1:]), checks.UNKNOWN).index_copy_(0, rows, read)
            graph, links = checked_rows(graph, pairs, scores, given)
        task = task if pairs is None else replace(task, rows="pair")
        return cls(
            task, graph, scores, known, calibration, train, weights, links and links.hiding(calibration)
        )

    @property
    def any_graph(self) -> Graph | None:
        """The graph whose nodes, or pairs of nodes, the rows are."""
        return self.pairs.graph if self.pairs else self.graph

    def without(self, rows: Tensor) -> "Examples":
        """With the labels of `rows` unknown."""
        calibration, train = (nodes[~torch.isin(nodes, rows)] for nodes in (self.calibration, self.train))
        labels = self.labels.index_fill(0, rows, checks.UNKNOWN)
        return replace(self, labels=labels, calibration=calibration, train=train)

    def problems(self) -> list[Problem]:
        """The one problem of a multi-class task, or a two-class problem for each label."""
        calibration, train = self.calibration, self.train
        context = partial(Context, self.graph, pairs=self.pairs)
        weights = self.weights, self.weights is not None
        if not self.task.multilabel:
            return [
                Problem(context(self.logits, train, self.labels), calibration, train, self.labels, *weights)
            ]
        return [
            Problem(context(part), calibration[y[calibration] >= 0], train[y[train] >= 0], y, *weights)
            for part, y in zip(self.task.split_logits(self.logits), self.labels.T, strict=True)
        ]


def _weighted(calibration: Tensor, weights: Any, n: int) -> tuple[Tensor, Tensor]:
    """Nodes of weight 0 are left out. Weights that sum to 1 must not pass for a single node, so they grow."""
    values = checks.as_weights(weights, calibration, n).to(calibration.device)
    calibration, values = calibration[values > 0], values[values > 0]
    values = (values / values.mean() * values.mean().clamp(1, _LARGEST_MEAN_WEIGHT)).float()
    return calibration, values.new_zeros(n).index_copy_(0, calibration, values)


def checked_rows(graph: Any, pairs: Any, logits: Tensor, given: Any) -> tuple[Graph | None, Pairs | None]:
    """The graph if the rows are its nodes, or the pairs if they are pairs of its nodes.

    `given` is what the user passed for the `logits`.
    """
    if graph is not None and not isinstance(graph, Graph):
        raise InputError(
            f"graph must be a calkit.Graph or None, not {type(graph).__name__}. "
            "Make one with calkit.Graph(edge_index, num_nodes=n) or calkit.Graph.from_pyg(data)."
        )
    if isinstance(pairs, Pairs):
        return None, pairs
    if pairs is not None:
        return None, Pairs.of(graph and graph.to(logits.device), pairs, len(logits))
    if graph is None:
        return None, None
    if graph.num_nodes != len(logits):
        raise InputError(
            f"The graph has {graph.num_nodes} nodes, but the logits have {len(logits)} rows. "
            "If those are scores of links, pass pairs= (--pairs)."
        )
    frames.require_node_order(given)
    return graph.to(logits.device), None
