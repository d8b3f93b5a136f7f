"""Checked predictions and labels, reduced to the few numbers per item that scores need."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from calkit.checks import as_labels, as_logits, as_nodes, as_probs, as_scores, require_one_of
from calkit.errors import InputError
from calkit.metrics.bins import WIDTH_BINS, Floats, Integers, width_bin
from calkit.metrics.forecast import Forecast

if TYPE_CHECKING:
    from calkit.graph import Graph

# A probability of exactly 0 for the true class costs 87.3 nats, not infinity.
_SMALLEST = torch.finfo(torch.float32).tiny
# Tables are exponentiated this many entries at a time, which stay in the cache.
_BLOCK = 1 << 17


@dataclass
class Predictions:
    table: Tensor
    """[items, classes] on the CPU."""
    is_logits: bool
    labels: Tensor
    degree: Integers | None


class MultiClass(Predictions):
    """One class per item. The forecast is the confidence that the top class is right."""

    @cached_property
    def _top(self) -> Tensor:
        return self.table.amax(1, keepdim=True)

    @cached_property
    def _at_label(self) -> np.ndarray:
        return self.table.gather(1, self.labels[:, None]).numpy()[:, 0]

    def _odds(self) -> Iterator[Tensor]:
        """exp(logits - their maximum), in blocks of rows."""
        rows = max(_BLOCK // self.table.shape[1], 1)
        for start in range(0, len(self.table), rows):
            yield (self.table[start : start + rows] - self._top[start : start + rows]).exp_()

    def _prob_blocks(self) -> Iterator[Tensor]:
        if not self.is_logits:
            return iter([self.table])
        return (odds.div_(odds.sum(1, keepdim=True)) for odds in self._odds())

    @cached_property
    def _confidence(self) -> Floats:
        if not self.is_logits:
            return self._top.numpy()[:, 0].astype(np.float64)
        # Summed in float64, confidences above 1 - 1e-7 keep their order.
        ones = torch.ones(self.table.shape[1], dtype=torch.float64)
        return torch.cat([odds.double() @ ones for odds in self._odds()]).reciprocal_().numpy()

    @cached_property
    def forecasts(self) -> list[Forecast]:
        right = self._at_label == self._top.numpy()[:, 0]
        # argmax is slow, and needed only where two classes can tie for the top.
        doubtful = np.flatnonzero(right & (self._confidence < 0.51))
        right[doubtful] = self.table.numpy().take(doubtful, 0).argmax(1) == self.labels.numpy()[doubtful]
        return [Forecast(self._confidence, right, self.degree)]

    @cached_property
    def _log_likelihood(self) -> np.ndarray:
        if self.is_logits:
            return np.log(self._confidence) + (self._at_label - self._top.numpy()[:, 0])
        return np.log(np.maximum(self._at_label, _SMALLEST))

    def accuracy(self) -> float:
        return np.count_nonzero(self.forecasts[0].outcome) / len(self.labels)

    def nll(self) -> float:
        return 0 - _total(self._log_likelihood) / len(self.labels)

    def brier(self) -> float:
        """The mean of sum_k (p_k - [y = k])^2 = sum_k p_k^2 - 2 p_y + 1."""
        squares = sum(_total_of_squares(block) for block in self._prob_blocks())
        likelihood = np.exp(self._log_likelihood) if self.is_logits else self._at_label
        return max((squares - 2 * _total(likelihood)) / len(self.labels) + 1, 0)

    def classwise_ece(self) -> float:
        """The mean over classes of the equal-width ECE of "this item is of that class"."""
        n, classes = self.table.shape
        excess, masses, start = np.zeros(classes * WIDTH_BINS), np.zeros(classes), 0
        for block in self._prob_blocks():
            probs, labels = block.numpy(), self.labels.numpy()[start : start + len(block)]
            start += len(block)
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
        return self._per_known_label(((f.probability > 0.5) == f.outcome).sum() for f in self.forecasts)

    def brier(self) -> float:
        return self._per_known_label(np.square(f.probability - f.outcome).sum() for f in self.forecasts)

    def nll(self) -> float:
        logits = self.table if self.is_logits else as_scores(None, self.table, multilabel=True)
        losses = binary_cross_entropy_with_logits(logits, self.labels.to(logits), reduction="none")
        return losses.numpy().mean(where=self.labels.numpy() >= 0, dtype=np.float64)


def _total(values: np.ndarray) -> float:
    return float(np.add.reduce(values, dtype=np.float64))


def _total_of_squares(table: Tensor) -> float:
    # Short dot products keep float32's rounding error near 1e-7 with no copy of the table.
    flat = table.numpy().ravel()
    pieces = (flat[start : start + 16384] for start in range(0, len(flat), 16384))
    return sum(float(piece @ piece) for piece in pieces)


def read_predictions(
    labels: Any, probs: Any, logits: Any, nodes: Any, graph: "Graph | None", multilabel: bool
) -> MultiClass | MultiLabel:
    """Check the arguments of `evaluate` and keep the chosen rows."""
    require_one_of(logits, probs)
    is_logits = probs is None
    table = as_logits(logits, multilabel=multilabel) if is_logits else as_probs(probs, multilabel=multilabel)
    n, classes = table.shape
    chosen = None if nodes is None else as_nodes(nodes, n, "nodes").cpu()
    truth = as_labels(labels, chosen, n, classes, multilabel=multilabel).cpu()
    if multilabel and truth.max() < 0:
        raise InputError("Every label of the chosen nodes is missing, so there is nothing to score.")
    degree = None if graph is None else _in_degree(graph, n)
    if chosen is not None:
        table = table.index_select(0, chosen.to(table.device))
        degree = None if degree is None else degree[chosen.numpy()]
    return (MultiLabel if multilabel else MultiClass)(table.cpu(), is_logits, truth, degree)


def _in_degree(graph: "Graph", n: int) -> Integers:
    from calkit.graph import Graph

    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a calkit.Graph or None, but it is a {type(graph).__name__}.")
    if graph.num_nodes != n:
        raise InputError(f"The graph has {graph.num_nodes} nodes, but the predictions have {n} rows.")
    return graph.in_degree.long().cpu().numpy()
