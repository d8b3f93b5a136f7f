"""How decisions turned out: their scores, and what their plots need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from calkit.graph import Graph
from calkit.metrics.groups import group_codes
from calkit.metrics.predictions import read_predictions
from calkit.task import Task
from calkit.utils import frames

Form = Literal["sets", "answers", "flags"]
# Where the curves are read, as shares of all nodes. The small ones are for a rare class.
VOLUMES = np.concatenate([np.geomspace(1e-4, 0.1, 30, endpoint=False), np.linspace(0.1, 1, 46)])


@dataclass(frozen=True, kw_only=True)
class Choices:
    """`chosen` is bool: [N, K] for the `form` "sets", and else [N]. Flags are for the column `positive`."""

    form: Form
    chosen: Tensor
    probs: Tensor
    task: Task
    graph: Graph | None = None
    positive: int | None = None
    class_names: Sequence[str] = ()
    promise: dict[str, float] = field(default_factory=dict)
    given: Any = None  # the caller's scores, if they have a pandas index that others are to be joined to

    def evaluate(
        self, labels: Any, *, nodes: Any = None, weights: Any = None, groups: Any = None
    ) -> dict[str, Any]:
        """The arguments are `calkit.evaluate`'s. A share of nothing, such as of no flags, is left out."""
        outcomes = self._outcomes(labels, nodes, weights)
        scores: dict[str, Any] = outcomes.scores()
        if groups is not None:
            (groups,) = frames.aligned(self.given, groups=groups)
            names, codes = group_codes(groups, len(self.chosen))
            parts = _members(codes[outcomes.rows])
            scores["groups"] = {names[code]: outcomes.at(items).scores() for code, items in parts.items()}
        return scores

    def results(
        self, labels: Any, *, nodes: Any = None, weights: Any = None, groups: Any = None
    ) -> dict[str, Any]:
        """`evaluate`'s scores, and the "diagnostics" that `calkit.report` draws. JSON can hold them."""
        outcomes = self._outcomes(labels, nodes, weights)
        drawn: dict[str, Any] = {"form": self.form, "promise": self.promise}
        if self.form != "sets":
            drawn |= outcomes.curve()
        else:
            drawn |= {"class": outcomes.by_class(), "class_names": list(self.class_names)}
            if self.graph is not None:
                drawn["degree"] = outcomes.by_degree(self.graph)
        return self.evaluate(labels, nodes=nodes, weights=weights, groups=groups) | {"diagnostics": drawn}

    def _outcomes(self, labels: Any, nodes: Any, weights: Any) -> "_Outcomes":
        labels, weights = frames.aligned(self.given, labels=labels, weights=weights)
        (nodes,) = frames.aligned_nodes(self.given, nodes=nodes)
        read = read_predictions(labels, self.probs, None, nodes, None, self.task, weights)
        rows = np.arange(len(self.chosen)) if read.rows is None else read.rows.numpy()
        chosen, probs = (each.cpu().numpy()[rows] for each in (self.chosen, self.probs))
        weights = np.ones(len(rows)) if read.weights is None else read.weights
        return _Outcomes(self.form, rows, chosen, probs, read.labels.numpy(), weights, self.positive)


@dataclass(frozen=True)
class _Outcomes:
    form: Form
    rows: NDArray
    chosen: NDArray
    probs: NDArray
    labels: NDArray
    weights: NDArray
    positive: int | None

    def at(self, items: NDArray) -> "_Outcomes":
        arrays = {name: value[items] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)

    @property
    def truth(self) -> NDArray:
        """[rows, K]: 1, 0, or -1 where a label is missing."""
        if self.labels.ndim == 2:
            return self.labels
        return (self.labels[:, None] == np.arange(self.probs.shape[1])).view(np.int8)

    def ranked(self) -> tuple[NDArray, NDArray, NDArray]:
        """The probability that an answer or a flag is right, whether it is, and whether that is known."""
        if self.form == "flags":
            truth = self.truth[:, self.positive]
            return self.probs[:, self.positive], truth == 1, truth >= 0
        if self.labels.ndim == 1:
            return self.probs.max(1), self.probs.argmax(1) == self.labels, self.labels >= 0
        right, known = (self.probs > 0.5) == self.labels, self.labels >= 0
        return np.maximum(self.probs, 1 - self.probs).prod(1), (right | ~known).all(1), known.any(1)

    def scores(self) -> dict[str, float]:
        chosen, everywhere = self.chosen, np.ones(len(self.rows), bool)
        if self.form == "sets":
            true, sizes = self.truth == 1, chosen.sum(1)
            found = (chosen & true).sum(1) / true.sum(1).clip(1)
            means = {"coverage": (found, true.any(1)), "size": (sizes, everywhere)}
            means["singletons"] = sizes == 1, everywhere
        else:
            _, right, known = self.ranked()
            answers = {"answered": (chosen, everywhere), "error": (~right, chosen & known)}
            flags = {"flagged": (chosen, everywhere), "precision": (right, chosen & known)}
            means = answers if self.form == "answers" else flags | {"recall": (chosen, right)}
        return {
            name: float(np.average(values[among], weights=self.weights[among]))
            for name, (values, among) in means.items()
            if among.any()
        }

    def by_class(self) -> list[dict[str, float]]:
        """How often each class is in the sets of its own nodes, and how large those are."""
        items, classes = (self.truth == 1).nonzero()
        weights, count = self.weights[items], np.bincount(classes)
        columns = {"coverage": self.chosen[items, classes], "size": self.chosen.sum(1)[items]}
        totals = np.bincount(classes, weights)
        sums = {name: np.bincount(classes, weights * values) for name, values in columns.items()}
        return [
            {"place": int(k), "nodes": int(count[k])}
            | {name: float(sums[name][k] / totals[k]) for name in sums}
            for k in count.nonzero()[0]
        ]

    def by_degree(self, graph: Graph) -> list[dict[str, float]]:
        """By the number of neighbours, in bands that double: 0, 1, 2 to 3, 4 to 7 and so on."""
        bands = _members(np.frexp((graph.connections.round().cpu().numpy()[self.rows] - 1).clip(0))[1])
        return [
            {"place": band, "nodes": len(items), **self.at(items).scores()} for band, items in bands.items()
        ]

    def curve(self) -> dict[str, list[float]]:
        """The share of right answers or flags among the surest nodes, at each of `VOLUMES`."""
        probs, right, known = self.ranked()
        order = np.flatnonzero(known)[np.argsort(-probs[known], kind="stable")]
        if not len(order):
            return {"volume": [], "right": []}
        taken, hits = self.weights[order].cumsum(), (self.weights * right)[order].cumsum()
        ends = taken.searchsorted(VOLUMES * taken[-1]).clip(max=len(order) - 1)
        return {"volume": VOLUMES.round(6).tolist(), "right": (hits[ends] / taken[ends]).round(5).tolist()}


def _members(codes: NDArray) -> dict[int, NDArray]:
    parts = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    return {code: items for code, items in enumerate(parts) if len(items)}
