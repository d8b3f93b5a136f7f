"""`evaluate`: from predictions and labels to named scores."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from calkit.errors import InputError, suggest
from calkit.metrics.catalog import SCORES
from calkit.metrics.groups import split_by_group
from calkit.metrics.predictions import Predictions, read_predictions
from calkit.task import Task
from calkit.utils.frames import aligned

if TYPE_CHECKING:
    from calkit.graph import Graph


def evaluate(
    labels: Any,
    *,
    probs: Any = None,
    logits: Any = None,
    nodes: Any = None,
    graph: "Graph | None" = None,
    pairs: Any = None,
    weights: Any = None,
    groups: Any = None,
    multilabel: bool = False,
    metrics: Iterable[str] | str | None = None,
) -> dict[str, Any]:
    """Score predictions against labels.

    Args:
        labels: [N] classes, or with `multilabel` an [N, L] table of 0, 1 and -1 (missing).
        probs: [N, K] probabilities. Pass these or `logits`.
        logits: [N, K] logits.
        nodes: A mask or the indices of the rows to score; all of them by default.
        graph: Adds the scores that bin nodes by degree.
        pairs: [2, N] nodes of the graph, if the rows are pairs. A pair has the lower of its ends' degrees.
        weights: [N] weights, none negative. A weight of 2 equals a repeated row, but for the noise floors.
        groups: [N] strings or integers. Adds "groups": the same scores for each group, by its name.
        multilabel: Whether the columns are independent yes-or-no labels.
        metrics: The keys of `calkit.metrics.SCORES` to compute; all of them by default.

    Returns:
        Finite fractions by name. A score that is undefined for this input is left out: `roc_auc` unless
        there are two classes and both occur, the degree scores without a graph, and so on.
    """
    names = _chosen_names(metrics)
    predictions = read_predictions(labels, probs, logits, nodes, graph, Task.of(multilabel), weights, pairs)
    scores = _scores(predictions, names)
    if groups is not None:
        (groups,) = aligned(logits if probs is None else probs, groups=groups)
        scores["groups"] = {name: _scores(part, names) for name, part in split_by_group(predictions, groups)}
    return scores


def _scores(predictions: Predictions, names: list[str]) -> dict[str, Any]:
    values = {name: SCORES[name].compute(predictions) for name in names if SCORES[name].applies(predictions)}
    return {name: float(value) for name, value in values.items() if value is not None}


def _chosen_names(metrics: Iterable[str] | str | None) -> list[str]:
    if metrics is None:
        return list(SCORES)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    for name in names:
        if name not in SCORES:
            raise InputError(
                f"There is no score called {name!r}.{suggest(str(name), SCORES)} "
                f"The scores are {', '.join(SCORES)}."
            )
    return names
