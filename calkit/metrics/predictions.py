"""Checked predictions and labels, reduced to the few numbers per item that scores need."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import Pairs
from calkit.metrics.bins import WIDTH_BINS, Floats, Integers, weighted, width_bin
from calkit.metrics.forecast import Forecast
from calkit.metrics.rows import ScoredRows, blocks_of, score_rows
from calkit.ops import pair_paths
from calkit.task import Task
from calkit.utils import checks, frames

# A weight below this share of the largest is raised to it, so that products of weights stay above 0.
_LIGHTEST = 1e-50


@dataclass
class Predictions(ABC):
    task: Task
    table: Tensor
    """[items, classes] on the CPU."""
    is_logits: bool
    labels: Tensor
    weights: Floats | None
    """All above 0. They are rescaled to a mean of 1."""
    degree: Integers | None
    rows: Tensor | None
    """Which of the `n` rows that were given these are; None for all of them."""
    n: int

    def __post_init__(self) -> None:
        if self.weights is not None:
            relative = (self.weights / self.weights.max()).clip(_LIGHTEST)
            self.weights = relative / relative.mean()

    def subset(self, items: Integers) -> Self:
        index = torch.from_numpy(items)
        return replace(
            self,
            table=self.table[index],
            labels=self.labels[index],
            weights=_take(self.weights, items),
            degree=_take(self.degree, items),
            rows=index if self.rows is None else self.rows[index],
        )

    @abstractmethod
    def check_logits(self, given: Tensor, rounding: float) -> None:
        """Refuses bad logits among all the rows that were given."""

    @property
    @abstractmethod
    def forecasts(self) -> list[Forecast]:
        """What the calibration errors judge."""

    @property
    def positives(self) -> list[Forecast]:
        """P(positive) of each yes-or-no question that the task asks."""
        return self.forecasts

    @abstractmethod
    def accuracy(self) -> float: ...

    @abstractmethod
    def nll(self) -> float: ...

    @abstractmethod
    def brier(self) -> float: ...


class MultiClass(Predictions):
    """One class per item. The forecast is the confidence that the top class is right."""

    @cached_property
    def _scored(self) -> ScoredRows:
        return score_rows(self.table, self.is_logits, self.labels, self.weights)

    @staticmethod
    def convert_logits(logits: Any) -> tuple[Tensor, float]:
        return checks.convert_logits(logits)

    def check_logits(self, given: Tensor, rounding: float) -> None:
        # The kernel's ends are those of the scored rows, and leave out NaN, which shows in the Brier score.
        complete = self.rows is None and not math.isnan(self._scored.total_brier)
        checks.check_logits(given, rounding, self._scored.ends if complete else None)

    @cached_property
    def forecasts(self) -> list[Forecast]:
        return [Forecast(self._scored.confidence, self._scored.right, self.weights, self.degree)]

    @cached_property
    def positives(self) -> list[Forecast]:
        if self.table.shape[1] != 2:
            return []
        first, second = self.table.numpy().T
        probs = _sigmoid(np.subtract(second, first, dtype=float)) if self.is_logits else second.astype(float)
        return [Forecast(probs, self.labels.numpy() == 1, self.weights, self.degree)]

    def accuracy(self) -> float:
        right = self._scored.right
        return (np.count_nonzero(right) if self.weights is None else self.weights @ right) / len(right)

    def nll(self) -> float:
        return self._scored.total_nll / len(self.labels)

    def brier(self) -> float:
        return max(self._scored.total_brier / len(self.labels), 0)

    def classwise_ece(self) -> float:
        """The mean over classes of the equal-width ECE of "this item is of that class"."""
        n, classes = self.table.shape
        if classes == 2:
            return self._binary_classwise_ece()
        excess, masses = np.zeros(classes * WIDTH_BINS), np.zeros(classes)
        for block, truth, weights in blocks_of(self.table, self.labels, self.weights):
            probs, labels = (block.softmax(1) if self.is_logits else block).numpy(), truth.numpy()
            true = probs[np.arange(len(probs)), labels].astype(np.float64)
            excess -= np.bincount(labels * WIDTH_BINS + width_bin(true), weights, len(excess))
            # Most entries of a wide table are in the first bin, which can be had as the remainder.
            large = np.flatnonzero(probs > 0.5 / WIDTH_BINS)
            values, column = probs.take(large).astype(np.float64), large % classes
            terms = values if weights is None else values * weights[large // classes]
            excess += np.bincount(column * WIDTH_BINS + width_bin(values), terms, len(excess))
            masses += probs.sum(0, dtype=np.float64) if weights is None else weights @ probs
            masses -= np.bincount(column, terms, classes)
        excess[::WIDTH_BINS] += masses
        return np.abs(excess).sum() / (n * classes)

    def _binary_classwise_ece(self) -> float:
        """The same from P(positive), which is at hand and spares a slow softmax over two columns."""
        (second,) = self.positives
        first = 1 - second.probability if self.is_logits else self.table[:, 0].double().numpy()
        bins = Forecast(first, ~second.outcome, self.weights).width_bins, second.width_bins
        return sum(each.gaps.sum() for each in bins) / 2


class MultiLabel(Predictions):
    """Independent yes-or-no labels. Each has a forecast, P(positive), on the items where it is known."""

    @staticmethod
    def convert_logits(logits: Any) -> tuple[Tensor, float]:
        return checks.as_table(logits, "logits")

    def check_logits(self, given: Tensor, rounding: float) -> None:
        checks.as_log_odds(given)

    @cached_property
    def forecasts(self) -> list[Forecast]:
        forecasts = []
        for column, labels in zip(self.table.T.contiguous(), self.labels.T.contiguous().numpy(), strict=True):
            known = np.flatnonzero(labels >= 0)
            if len(known):
                values = column.numpy()[known].astype(float)
                probs = _sigmoid(values) if self.is_logits else values
                weights, degree = _take(self.weights, known), _take(self.degree, known)
                forecasts.append(Forecast(probs, labels[known] == 1, weights, degree))
        return forecasts

    def _per_known_label(self, terms: Callable[[Forecast], np.ndarray]) -> float:
        total = sum(weighted(terms(each), each.weights).sum() for each in self.forecasts)
        return total / sum(each.total for each in self.forecasts)

    def accuracy(self) -> float:
        return self._per_known_label(lambda f: (f.probability > 0.5) == f.outcome)

    def brier(self) -> float:
        return self._per_known_label(lambda f: np.square(f.probability - f.outcome))

    def nll(self) -> float:
        logits = self.table if self.is_logits else self.task.read_scores(None, self.table)
        losses = binary_cross_entropy_with_logits(logits, self.labels.to(logits), reduction="none")
        terms = weighted(losses.numpy().T, self.weights)
        total = terms.sum(where=self.labels.numpy().T >= 0, dtype=np.float64)
        return total / sum(each.total for each in self.forecasts)


def read_predictions(
    labels: Any,
    probs: Any,
    logits: Any,
    nodes: Any,
    graph: Graph | None,
    task: Task,
    weights: Any = None,
    pairs: Any = None,
) -> Predictions:
    """Check the arguments of `evaluate` and keep the chosen rows."""
    checks.require_one_of(logits, probs)
    is_logits = probs is None
    if frames.is_pandas(scores := logits if is_logits else probs):
        labels, weights = frames.aligned(scores, labels=labels, weights=weights)
        (nodes,) = frames.aligned_nodes(scores, nodes=nodes)
        if graph is not None and pairs is None:
            frames.require_node_order(scores)
    kind = MultiLabel if task.multilabel else MultiClass
    given, rounding = (
        kind.convert_logits(task.merged(logits, "logits")) if is_logits else (task.read_probs(probs), 0.0)
    )
    n, classes = given.shape
    rows, weights = _chosen_rows(nodes, weights, n)
    truth = task.read_labels(labels, rows, n, classes).cpu()
    if task.multilabel and truth.max() < 0:
        raise InputError("Every label of the chosen nodes is missing, so there is nothing to score.")
    table, degree = given, _degrees(graph, pairs, n)
    if rows is not None:
        table, degree = given.index_select(0, rows.to(given.device)), _take(degree, rows.numpy())
    predictions = kind(task, table.cpu(), is_logits, truth, weights, degree, rows, n)
    if is_logits:
        # Last, so that the pass that scores the table can serve its check too.
        predictions.check_logits(given, rounding)
    return predictions


def _chosen_rows(nodes: Any, weights: Any, n: int) -> tuple[Tensor | None, Floats | None]:
    """The rows to score (None for all) and their weights. A row of weight 0 is not among them."""
    rows = None if nodes is None else checks.as_nodes(nodes, n, "nodes").cpu()
    if weights is None:
        return rows, None
    weights = checks.as_weights(weights, rows, n)
    if not weights.all():
        kept = weights.nonzero()[:, 0]
        rows, weights = kept if rows is None else rows[kept], weights[kept]
    return rows, weights.numpy()


def _sigmoid(logits: Floats) -> Floats:
    """In place. Torch's rounds the end of an array differently from the rest, which breaks ties."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(logits, out=logits), out=logits)
    logits += 1
    return np.reciprocal(logits, out=logits)


def _take(values: np.ndarray | None, items: Integers) -> np.ndarray | None:
    return None if values is None else values[items]


def _degrees(graph: Graph | None, pairs: Any, n: int) -> Integers | None:
    """A pair has that of its less connected end, without its own edge and with a self loop."""
    if graph is not None and not isinstance(graph, Graph):
        raise InputError(f"graph must be a calkit.Graph or None, but it is a {type(graph).__name__}.")
    if pairs is not None and (links := Pairs.of(graph, pairs, n, "predictions")):
        return pair_paths(links.edges, links.ends).degrees.amin(0).round().long().cpu().numpy() + 1
    if graph is None:
        return None
    if graph.num_nodes != n:
        raise InputError(f"The graph has {graph.num_nodes} nodes, but the predictions have {n} rows.")
    # Weighted degrees are rounded, and capped since the bins count the nodes of each degree.
    return graph.connections.round().clamp(max=graph.merged().num_edges).long().cpu().numpy()
