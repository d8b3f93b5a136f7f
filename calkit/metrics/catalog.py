"""The scores, one row each: what it is called, how to read it, how it is computed and when it applies."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from calkit.metrics.forecast import Forecast

Compute = Callable[[Any], float | None]
"""From `Predictions` to a score, or to None where it is undefined."""


def _always(predictions: Any) -> bool:
    return True


def _with_graph(predictions: Any) -> bool:
    return predictions.degree is not None


def _mean(score: Callable[[Forecast], float | None], forecasts: list[Forecast]) -> float | None:
    """With several labels, the mean over those for which the score is defined."""
    values = [value for value in map(score, forecasts) if value is not None]
    return sum(values) / len(values) if values else None


def _of_forecasts(score: Callable[[Forecast], float | None]) -> Compute:
    return lambda predictions: _mean(score, predictions.forecasts)


def _of_positives(score: Callable[[Forecast], float | None]) -> Compute:
    """Undefined with more than two classes, where no class is the positive one."""
    return lambda predictions: _mean(score, predictions.positives)


class Score(NamedTuple):
    title: str
    compute: Compute = lambda predictions: None
    better: Literal["lower", "higher"] | None = "lower"
    floor: str | None = None
    """The key of its noise floor."""
    applies: Callable[[Any], bool] = _always
    percent: bool = True
    """Whether tables show it times 100. `evaluate` always returns fractions."""
    decimals: int = 2
    """In a table of several runs."""


# Tables and files keep this order, so P(positive) leads wherever there is one.
SCORES = {
    "ece_positive": Score(
        "P(positive) ECE", _of_positives(lambda f: f.fine_bins.gaps.sum()), floor="ece_positive_floor"
    ),
    "ece_positive_floor": Score("P(positive) ECE floor", _of_positives(lambda f: f.fine_bins.floor()), None),
    "roc_auc": Score("ROC AUC", _of_positives(lambda f: f.auroc), "higher", decimals=1),
    "average_precision": Score(
        "average precision", _of_positives(lambda f: f.average_precision), "higher", decimals=1
    ),
    "accuracy": Score("accuracy", lambda p: p.accuracy(), "higher", decimals=1),
    "map": Score(
        "mAP",
        _of_positives(lambda f: f.average_precision),
        "higher",
        applies=lambda p: p.task.multilabel,
        decimals=1,
    ),
    "nll": Score("NLL", lambda p: p.nll(), percent=False, decimals=3),
    "brier": Score("Brier", lambda p: p.brier(), percent=False, decimals=3),
    "auroc": Score("right-vs-wrong AUROC", _of_forecasts(lambda f: f.auroc), "higher", decimals=1),
    "ece": Score("ECE", _of_forecasts(lambda f: f.mass_bins.gaps.sum()), floor="ece_floor"),
    "ece_floor": Score("ECE floor", _of_forecasts(lambda f: f.mass_bins.floor()), None),
    "ece_degree": Score(
        "degree ECE",
        _of_forecasts(lambda f: f.degree_bins.shuffled_gaps[0].sum()),
        floor="ece_degree_floor",
        applies=_with_graph,
    ),
    "ece_degree_floor": Score(
        "degree ECE floor",
        _of_forecasts(lambda f: f.degree_bins.floor(shuffled=True)),
        None,
        applies=_with_graph,
    ),
    "ece_width": Score(
        "equal-width ECE", _of_forecasts(lambda f: f.width_bins.gaps.sum()), floor="ece_width_floor"
    ),
    "ece_width_floor": Score("equal-width ECE floor", _of_forecasts(lambda f: f.width_bins.floor()), None),
    "ece_smooth": Score("smooth ECE", _of_forecasts(Forecast.smooth_ece)),
    "ece_classwise": Score(
        "classwise ECE", lambda p: p.classwise_ece(), applies=lambda p: not p.task.multilabel
    ),
    "mce": Score("MCE", _of_forecasts(lambda f: f.width_bins.largest_error())),
    "var_ece": Score(
        "VarECE", _of_forecasts(Forecast.degree_gap_variance), applies=_with_graph, percent=False
    ),
}
