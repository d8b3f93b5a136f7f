"""`evaluate`: from predictions and labels to named scores."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from calkit.errors import InputError, suggest
from calkit.metrics.catalog import SCORES
from calkit.metrics.forecast import Forecast
from calkit.metrics.predictions import read_predictions
from calkit.task import Task

if TYPE_CHECKING:
    from calkit.graph import Graph

_OF_PREDICTIONS: dict[str, Callable[[Any], float]] = {
    "accuracy": lambda predictions: predictions.accuracy(),
    "nll": lambda predictions: predictions.nll(),
    "brier": lambda predictions: predictions.brier(),
    "ece_classwise": lambda predictions: predictions.classwise_ece(),
}
# With several labels, these are averaged over the labels for which they are defined.
_OF_A_FORECAST: dict[str, Callable[[Forecast], float | None]] = {
    "map": Forecast.average_precision,
    "auroc": Forecast.auroc,
    "ece": lambda forecast: forecast.mass_bins.gaps().sum(),
    "ece_floor": lambda forecast: forecast.mass_bins.floor(),
    "ece_degree": lambda forecast: forecast.degree_bins.shuffled_gaps()[0].sum(),
    "ece_degree_floor": lambda forecast: forecast.degree_bins.floor(shuffled=True),
    "ece_width": lambda forecast: forecast.width_bins.gaps().sum(),
    "ece_width_floor": lambda forecast: forecast.width_bins.floor(),
    "ece_smooth": Forecast.smooth_ece,
    "mce": lambda forecast: forecast.width_bins.largest_error(),
    "var_ece": Forecast.degree_gap_variance,
}
_NEED_GRAPH = {"ece_degree", "ece_degree_floor", "var_ece"}


def evaluate(
    labels: Any,
    *,
    probs: Any = None,
    logits: Any = None,
    nodes: Any = None,
    graph: "Graph | None" = None,
    multilabel: bool = False,
    metrics: Iterable[str] | str | None = None,
) -> dict[str, float]:
    """Score predictions against labels.

    Args:
        labels: [N] classes, or with `multilabel` an [N, L] table of 0, 1 and -1 (missing).
        probs: [N, K] probabilities. Pass these or `logits`.
        logits: [N, K] logits.
        nodes: A mask or the indices of the rows to score; all of them by default.
        graph: Adds the scores that bin nodes by degree.
        multilabel: Whether the columns are independent yes-or-no labels.
        metrics: The keys of `calkit.metrics.SCORES` to compute; all of them by default.

    Returns:
        Finite fractions by name. A score that is undefined for this input is left out: `auroc` when
        every answer is right, the degree scores without a graph, `map` for a single-label task.
    """
    names = _chosen_names(metrics)
    predictions = read_predictions(labels, probs, logits, nodes, graph, Task.of(multilabel))
    scores = {}
    for name in names:
        if name == ("ece_classwise" if multilabel else "map") or (graph is None and name in _NEED_GRAPH):
            continue
        if name in _OF_PREDICTIONS:
            scores[name] = float(_OF_PREDICTIONS[name](predictions))
        elif values := [v for v in map(_OF_A_FORECAST[name], predictions.forecasts) if v is not None]:
            scores[name] = float(sum(values)) / len(values)
    return scores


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
