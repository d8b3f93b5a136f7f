"""Checked predictions and labels, reduced to the few numbers per item that scores need."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.metrics.bins import WIDTH_BINS, Integers, width_bin
from calkit.metrics.forecast import Forecast
from calkit.metrics.rows import blocks_of, score_rows
from calkit.task import Task
from calkit.utils.checks import as_labels, as_logits, as_nodes, as_table, as_tensor, require_one_of


@dataclass
class Predictions:
    table: Tensor
    """[items, classes] on the CPU."""
    is_logits: bool
    labels: Tensor
    degree: Integers | None


class MultiClass(Predictions):
    """One class per item. The forecast is the confidence that the top class is right."""

    def __init__(self, table: Tensor, is_logits: bool, labels: Tensor, degree: Integers | None) -> None:
        super().__init__(table, is_logits, labels, degree)
        self._rows = score_rows(table, is_logits, labels)
        self.forecasts = [Forecast(self._rows.confidence, self._rows.right, degree)]

    @property
    def ends(self) -> tuple[float, float] | None:
        """The least and the largest entry, if the scoring found them and met no NaN."""
        return None if math.isnan(self._rows.total_brier) else self._rows.ends

    def accuracy(self) -> float:
        return np.count_nonzero(self._rows.right) / len(self._rows.right)

    def nll(self) -> float:
        return self._rows.total_nll / len(self._rows.right)

    def brier(self) -> float:
        return max(self._rows.total_brier / len(self._rows.right), 0)

    def classwise_ece(self) -> float:
        """The mean over classes of the equal-width ECE of "this item is of that class"."""
        n, classes = self.table.shape
        excess, masses = np.zeros(classes * WIDTH_BINS), np.zeros(classes)
        for block, truth in blocks_of(self.table, self.labels):
            probs, labels = (block.softmax(1) if self.is_logits else block).numpy(), truth.numpy()
            true = probs[np.arange(len(probs)), labels].astype(np.float64)
            excess -= np.bincount(labels * WIDTH_BINS + width_bin(true), minlength=len(excess))
            # Most entries of a wide table are in the first bin, which can be had as the remainder.
            large = np.flatnonzero(probs > 0.5 / WIDTH_BINS)
            values, column = probs.take(large).astype(np.float64), large % classes
            excess += np.bincount(column * WIDTH_BINS + width_bin(values), values, len(excess))
            masses += probs.sum(0, dtype=np.float64) - np.bincount(column, values, classes)
        excess[::WIDTH_BINS] += masses
        return np.abs(excess).sum() / (n * classes)


class MultiLabel(Predictions):
    """Independent yes-or-no labels. Each has a forecast, P(positive), on the items where it is known."""

    @cached_property
    def forecasts(self) -> list[Forecast]:
        forecasts = []
        for column, labels in zip(self.table.T.contiguous(), self.labels.T.contiguous().numpy(), strict=True):
            known = np.flatnonzero(labels >= 0)
            if len(known):
                probs = column.double().sigmoid() if self.is_logits else column.double()
                degree = None if self.degree is None else self.degree[known]
                forecasts.append(Forecast(probs.numpy()[known], labels[known] == 1, degree))
        return forecasts

    def _per_known_label(self, totals: Iterator[float]) -> float:
        return sum(totals) / sum(len(forecast.outcome) for forecast in self.forecasts)

    def accuracy(self) -> float:
        return self._per_known_label(int(((f.probability > 0.5) == f.outcome).sum()) for f in self.forecasts)

    def brier(self) -> float:
        return self._per_known_label(np.square(f.probability - f.outcome).sum() for f in self.forecasts)

    def nll(self) -> float:
        logits = self.table if self.is_logits else Task.of(multilabel=True).read_scores(None, self.table)
        losses = binary_cross_entropy_with_logits(logits, self.labels.to(logits), reduction="none")
        return losses.numpy().mean(where=self.labels.numpy() >= 0, dtype=np.float64)


def read_predictions(
    labels: Any, probs: Any, logits: Any, nodes: Any, graph: Graph | None, task: Task
) -> MultiClass | MultiLabel:
    """Check the arguments of `evaluate` and keep the chosen rows."""
    require_one_of(logits, probs)
    is_logits = probs is None
    if is_logits and nodes is None and not task.multilabel:
        logits = as_tensor(logits, "logits")
        if (table := as_table(logits, "logits")[0]).shape[1] > 1:
            # Every row is scored, so one pass over the table serves its check too.
            truth = as_labels(labels, None, *table.shape).cpu()
            scored = MultiClass(table.cpu(), True, truth, _in_degree(graph, len(table)))
            as_logits(logits, ends=scored.ends)
            return scored
    table = task.read_logits(logits) if is_logits else task.read_probs(probs)
    n, classes = table.shape
    chosen = None if nodes is None else as_nodes(nodes, n, "nodes").cpu()
    truth = task.read_labels(labels, chosen, n, classes).cpu()
    if truth.max() < 0:
        raise InputError("Every label of the chosen nodes is missing, so there is nothing to score.")
    degree = _in_degree(graph, n)
    if chosen is not None:
        table = table.index_select(0, chosen.to(table.device))
        degree = None if degree is None else degree[chosen.numpy()]
    return (MultiLabel if task.multilabel else MultiClass)(table.cpu(), is_logits, truth, degree)


def _in_degree(graph: Graph | None, n: int) -> Integers | None:
    if graph is None:
        return None
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a calkit.Graph or None, but it is a {type(graph).__name__}.")
    if graph.num_nodes != n:
        raise InputError(f"The graph has {graph.num_nodes} nodes, but the predictions have {n} rows.")
    return graph.in_degree.long().cpu().numpy()
