"""Plots of a whole experiment: what each calibrator cost, and how each classifier learnt."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from calkit.report.canvas import FAINT, legend, literal, make_room, panels, styles, text_width, title
from calkit.report.summary import MEASURES, NO_SHIFT, UNCALIBRATED, Row, grouped, shift_name

_COSTS = {"fit_seconds": "Time to fit, s", "peak_memory_mb": "Peak memory, MB"}


def plot_costs(results: Mapping[str, Any]) -> Figure:
    """Each calibrator's median time to fit and peak memory on each dataset."""
    rows = [row for row in results["rows"] if row["calibrator"] != UNCALIBRATED]
    keys = [key for key in _COSTS if any(row.get(key) for row in rows)]
    datasets = grouped(rows, lambda row: row["dataset"] + " (generated)" * bool(row.get("generated")))
    style = styles(row["calibrator"] for row in rows)
    figure, grid = panels(len(keys), (3.4, max(0.35 * len(datasets), 1.2)))
    dots = {}
    for axes, key in zip(grid, keys, strict=True):
        for height, group in enumerate(datasets.values()):
            axes.axhline(height, color=FAINT, linewidth=0.8)
            measured = grouped((row for row in group if row.get(key)), lambda row: row["calibrator"])
            offsets = np.linspace(-0.3, 0.3, len(measured) + 2)[1:-1]
            for offset, (name, runs) in zip(offsets, measured.items(), strict=True):
                median = np.median([row[key] for row in runs])
                (dots[name],) = axes.plot(median, height + offset, linestyle="", markersize=5, **style[name])
        axes.set(xscale="log", ylim=(len(datasets) - 0.5, -0.5), yticks=[])
        low, high = np.log10(axes.get_xlim())
        axes.set_xlim(10 ** np.floor(low), 10 ** np.ceil(high))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_locator=NullLocator())
        title(axes, _COSTS[key])
    names = [literal(name) for name in datasets]
    grid[0].set_yticks(range(len(names)), names)
    make_room(figure, left=max(text_width(names) - 0.5, 0))
    legend(figure, dots)
    return figure


def plot_learning_curves(curves: Sequence[Row], scores: Sequence[str] | None = None) -> Figure:
    """Scores over the classifier's epochs: a row of panels for each test set and a line for each loss.

    `curves` are those entries of the results' "curves" that share a dataset and a classifier.
    A line is the mean over runs, up to the last epoch that all of them reached.
    """
    if scores is None:
        quality = "map" if any("map" in curve for curve in curves) else "accuracy"
        has_positive = any("ece_positive" in curve for curve in curves)
        keys = ("ece_positive", "roc_auc", "nll") if has_positive else (quality, "nll", "ece")
        scores = [key for key in keys if any(key in curve for curve in curves)]
    by_shift = grouped(curves, lambda curve: curve.get("shift", NO_SHIFT))
    figure, grid = panels(len(by_shift) * len(scores), (2.4, 1.7), columns=max(len(scores), 1))
    cells = [(shift, key) for shift in by_shift for key in scores]
    lines, style = {}, styles(curve["loss"] for curve in curves)
    for axes, (shift, key) in zip(grid, cells, strict=True):
        score = MEASURES[key]
        for loss, runs in grouped((c for c in by_shift[shift] if key in c), lambda c: c["loss"]).items():
            epochs = min((run["epoch"] for run in runs), key=len)
            mean = np.array([run[key][: len(epochs)] for run in runs], dtype=float).mean(0)
            (lines[loss],) = axes.plot(
                epochs,
                mean * (100 if score.percent else 1),
                color=style[loss]["color"],
                marker="." * (len(epochs) == 1),
            )
        axes.set(xlabel="epoch", ylabel=score.title + ", %" * score.percent)
        axes.locator_params(nbins=4)
        title(axes, shift_name(shift))
    legend(figure, lines)
    return figure
