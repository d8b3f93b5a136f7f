"""Reliability diagrams, and calibration by degree."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calkit.metrics.diagnostics import diagnostics
from calkit.report.canvas import FAINT, GREY, Runs, colour, legend, panels, runs_with, styles, title

_DIAGNOSTICS = "the result of calkit.report.diagnostics"
# The frequency in a bin of fewer items than this is mostly noise.
_FEW = 20


def reliability_diagram(probs: Any, labels: Any, nodes: Any = None, *, multilabel: bool = False) -> Figure:
    """Accuracy against confidence in 15 equal-width bins, for the rows `nodes` of `probs`."""

    return plot_reliability({"": diagnostics(probs, labels, nodes, multilabel=multilabel)})


def _pooled(runs: Runs, part: str, needs: str) -> dict[str, np.ndarray]:
    """The number of items in each bin, and their means, over all runs. Empty bins have NaN."""
    totals = runs_with(runs, part, needs=needs)
    sums = {key: np.sum([total[key] for total in totals], axis=0) for key in totals[0]}
    count = sums.pop("count")
    return {key: total / np.where(count > 0, count, np.nan) for key, total in sums.items()} | {"count": count}


def _axis_names(runs: Runs) -> tuple[str, str]:
    multilabel = runs_with(runs, "multilabel", needs=_DIAGNOSTICS)[0]
    return ("P(positive)", "share positive") if multilabel else ("confidence", "accuracy")


def plot_reliability(
    methods: Mapping[str, Runs], shifted: Mapping[str, Mapping[str, Runs]] | None = None
) -> Figure:
    """A reliability diagram for each method, from its diagnostics.

    Grey bars show the share of predictions in each bin, and bins with few of them are hollow.
    `shifted` maps the name of another test set to the same methods' diagnostics there, and adds a line.
    """
    figure, grid = panels(len(methods), (2.0, 2.0) if len(methods) > 1 else (3.4, 3.4))
    lines = {}
    for axes, (name, runs) in zip(grid, methods.items(), strict=True):
        bins = _pooled(runs, "reliability", _DIAGNOSTICS)
        axes.stairs(
            bins["count"] / bins["count"].sum(),
            np.linspace(0, 1, len(bins["count"]) + 1),
            fill=True,
            color=FAINT,
        )
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
        lines["in distribution"] = _reliability_line(axes, bins, colour(0))
        if not shifted:
            x, y = lines["in distribution"].get_data()
            axes.fill_between(x, x, y, color=colour(0), alpha=0.15, linewidth=0)
        for index, (shift, others) in enumerate((shifted or {}).items(), 1):
            if name in others:
                bins = _pooled(others[name], "reliability", _DIAGNOSTICS)
                lines[shift] = _reliability_line(axes, bins, colour(index))
        x, y = _axis_names(runs)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel=x, ylabel=y)
        title(axes, name)
    if shifted:
        legend(figure, lines)
    return figure


def _reliability_line(axes: Axes, bins: dict[str, np.ndarray], shade: str) -> Any:
    x, y, many = bins["probability"], bins["outcome"], bins["count"] >= _FEW
    style: dict[str, Any] = {"color": shade, "marker": "o", "markersize": 3.5, "clip_on": False}
    axes.plot(x[~many], y[~many], linestyle="", markerfacecolor="white", markeredgewidth=0.6, **style)
    return axes.plot(x[many], y[many], **style)[0]


def plot_degree(methods: Mapping[str, Runs]) -> Figure:
    """Accuracy minus confidence in ten bins of equally many nodes, from the lowest degrees to the highest."""
    figure, (axes,) = panels(min(len(methods), 1), (5.6, 2.4))
    axes.axhline(0, color=GREY, linewidth=0.8, linestyle="--")
    lines, style = {}, styles(methods)
    for name, runs in methods.items():
        bins = _pooled(runs, "degree", "diagnostics that were made with a graph")
        (lines[name],) = axes.plot(100 * (bins["outcome"] - bins["probability"]), markersize=4, **style[name])
    x, y = _axis_names(runs)
    degrees = ["" if np.isnan(degree) else f"{degree:.{int(degree < 10)}f}" for degree in bins["degree"]]
    axes.set_xticks(range(len(degrees)), degrees)
    axes.set(xlabel="mean in-degree of each tenth of the nodes", ylabel=f"{y} - {x}, %")
    title(axes, "Calibration by degree")
    legend(figure, lines)
    return figure
