"""Reliability diagrams, and calibration by degree."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from calkit.metrics.bins import POSITIVE_EDGES
from calkit.metrics.diagnostics import diagnostics
from calkit.report.canvas import FAINT, GREY, Runs, colour, legend, panels, runs_with, styles, title

_DIAGNOSTICS = "the result of calkit.report.diagnostics"
# The frequency in a bin is mostly noise below this many rows, or on log-odds axes this many rare outcomes.
_FEW, _FEW_RARE = 20, 5
# A class with a smaller share would be squeezed into a corner of linear axes.
_RARE = 0.15
_LOG_ODDS_TICKS = np.array([0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999])

Totals = dict[str, np.ndarray]


def reliability_diagram(
    probs: Any, labels: Any, nodes: Any = None, *, weights: Any = None, multilabel: bool = False
) -> Figure:
    """`plot_reliability` for the rows `nodes` of `probs`."""
    return plot_reliability({"": diagnostics(probs, labels, nodes, weights=weights, multilabel=multilabel)})


def _pooled(runs: Runs, part: str, needs: str = _DIAGNOSTICS) -> Totals:
    """The weight and the number of rows of each bin, and their means, over all runs. Empty bins have NaN."""
    totals = [{"rows": total["count"], **total} for total in runs_with(runs, part, needs=needs)]
    sums = {key: np.sum([total[key] for total in totals], axis=0) for key in totals[0]}
    sizes = {key: sums.pop(key) for key in ("count", "rows")}
    return {
        key: total / np.where(sizes["count"] > 0, sizes["count"], np.nan) for key, total in sums.items()
    } | sizes


def _first(runs: Runs) -> Mapping[str, Any]:
    runs_with(runs, "reliability", needs=_DIAGNOSTICS)
    return runs if isinstance(runs, Mapping) else runs[0]


def _axis_names(runs: Runs) -> tuple[str, str]:
    of_positive = "positive" in _first(runs) or _first(runs)["multilabel"]
    return ("P(positive)", "share positive") if of_positive else ("confidence", "accuracy")


class _Linear:
    """Axes from 0 to 1, with the bins of equal width."""

    part = "reliability"
    limits = 0.0, 1.0

    def edges(self, bins: Totals) -> np.ndarray:
        return np.linspace(0, 1, len(bins["count"]) + 1)

    def has_many(self, bins: Totals) -> np.ndarray:
        return bins["rows"] >= _FEW

    def set_up(self, axes: Axes) -> None:
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])


class _LogOdds(_Linear):
    """Log-odds axes that span the bins in use, for a rare class. A frequency of 0 lies on their edge."""

    part = "positive"

    def __init__(self, panels: list[Totals]) -> None:
        used = np.flatnonzero(sum(bins["count"] for bins in panels))
        # One more bin on each side leaves room, and the outermost bins are closed at half their edge.
        edges = POSITIVE_EDGES.clip(POSITIVE_EDGES[1] / 2, 1 - POSITIVE_EDGES[1] / 2)
        seen = [x for bins in panels for x in bins["outcome"][self.has_many(bins)] if 0 < x < 1]
        seen += edges.take([used[0] - 1, used[-1] + 2], mode="clip").tolist()
        self.limits = max(min(seen), edges[0]), min(max(seen), edges[-1])

    def edges(self, bins: Totals) -> np.ndarray:
        return POSITIVE_EDGES.clip(*self.limits)

    def has_many(self, bins: Totals) -> np.ndarray:
        stated, seen = (np.minimum(bins[key], 1 - bins[key]) for key in ("probability", "outcome"))
        return super().has_many(bins) & (bins["rows"] * np.maximum(stated, seen) >= _FEW_RARE)

    def set_up(self, axes: Axes) -> None:
        low, high = self.limits
        ticks = _LOG_ODDS_TICKS[(low <= _LOG_ODDS_TICKS) & (high >= _LOG_ODDS_TICKS)]
        ticks = ticks if len(ticks) > 1 else np.array(self.limits)
        axes.set(xscale="logit", yscale="logit")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, [f"{100 * tick:.4g}%" for tick in ticks], fontsize=7)
            axis.set_minor_locator(NullLocator())


def _scale_for(all_runs: list[Runs]) -> _Linear:
    if not all("positive" in _first(runs) for runs in all_runs):
        return _Linear()
    panels = [_pooled(runs, "positive") for runs in all_runs]
    share = np.nansum(panels[0]["outcome"] * panels[0]["count"]) / panels[0]["count"].sum()
    return _LogOdds(panels) if min(share, 1 - share) < _RARE else _Linear()


def plot_reliability(
    methods: Mapping[str, Runs], shifted: Mapping[str, Mapping[str, Runs]] | None = None
) -> Figure:
    """A reliability diagram for each method, from its diagnostics. A rare class gets log-odds axes.

    Grey bars show the share of predictions in each bin, and bins with few of them are hollow.
    `shifted` maps the name of another test set to the same methods' diagnostics there, and adds a line.
    """
    figure, grid = panels(len(methods), (2.0, 2.0) if len(methods) > 1 else (3.4, 3.4))
    tests = {"in distribution": methods, **(shifted or {})}
    scale = _scale_for([test[name] for test in tests.values() for name in methods if name in test])
    lines = {}
    for axes, (name, runs) in zip(grid, methods.items(), strict=True):
        _backdrop(axes, runs, scale)
        for index, (test, found) in enumerate(tests.items()):
            if name in found:
                lines[test] = _reliability_line(axes, _pooled(found[name], scale.part), scale, colour(index))
        if not shifted:
            x, y = lines["in distribution"].get_data()
            axes.fill_between(x, x, y, color=colour(0), alpha=0.15, linewidth=0)
        title(axes, name)
    if shifted:
        legend(figure, lines)
    return figure


def _backdrop(axes: Axes, runs: Runs, scale: _Linear) -> None:
    """The axes, the share of predictions in each bin, and the diagonal."""
    bins, (x, y) = _pooled(runs, scale.part), _axis_names(runs)
    scale.set_up(axes)
    axes.set(xlim=scale.limits, ylim=scale.limits, xlabel=x, ylabel=y)
    shares = bins["count"] / bins["count"].sum()
    axes.stairs(shares, scale.edges(bins), fill=True, color=FAINT, transform=axes.get_xaxis_transform())
    axes.plot(scale.limits, scale.limits, color=GREY, linewidth=0.8, linestyle="--")


def _reliability_line(axes: Axes, bins: Totals, scale: _Linear, shade: str) -> Any:
    x, y = (bins[key].clip(*scale.limits) for key in ("probability", "outcome"))
    many = scale.has_many(bins)
    style: dict[str, Any] = {"color": shade, "marker": "o", "markersize": 3.5, "clip_on": False}
    axes.plot(x[~many], y[~many], linestyle="", markerfacecolor="white", markeredgewidth=0.6, **style)
    return axes.plot(x[many], y[many], **style)[0]


def plot_degree(methods: Mapping[str, Runs]) -> Figure:
    """Frequency minus probability in ten bins of equally many nodes, from low degrees to high."""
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
