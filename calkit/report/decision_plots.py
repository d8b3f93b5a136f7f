"""How a rule's decisions turned out: sets by class and by degree, and the curves that thresholds cut."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calkit.report.canvas import GREY, Runs, legend, literal, panels, runs_with, styles, title
from calkit.report.summary import grouped

_RESULTS = "the result of a decision's `results`"
_MOST_NAMED = 12  # classes, beyond which the axis has their numbers
_RARE = 0.1  # flags for a smaller share of the nodes get a logarithmic axis


def plot_decisions(methods: Mapping[str, Runs]) -> Figure:
    """For one rule. Each method has the `Decision.results` of a run, or of several to be averaged."""
    runs = {name: [each] if isinstance(each, Mapping) else list(each) for name, each in methods.items()}
    first = runs_with([run for each in runs.values() for run in each], "diagnostics", needs=_RESULTS)[0]
    figure, handles = _plot_sets(runs, first) if first["form"] == "sets" else _plot_curves(runs, first)
    legend(figure, handles)
    return figure


def _plot_sets(runs: dict[str, list[Any]], first: Mapping[str, Any]) -> tuple[Figure, dict[str, Any]]:
    parts = [part for part in ("class", "degree") if part in first]
    figure, grid = panels(2 * len(parts), (3.2, 2), columns=2)
    style, handles = styles(runs), {}
    for axes, (part, score) in zip(grid, ((p, s) for p in parts for s in ("coverage", "size")), strict=True):
        for name, each in runs.items():
            places, means = _pooled(runs_with(each, "diagnostics", part, needs=_RESULTS), score)
            line = "-" if part == "degree" else ""
            (handles[name],) = axes.plot(places, means, linestyle=line, markersize=4, **style[name])
        title(axes, f"{score} by {part}")
        _name_places(axes, part, first)
        if score == "coverage":
            axes.yaxis.set_major_formatter(_percent)
            handles |= _promise(axes, first, score)
    return figure, handles


def _pooled(runs: Sequence[Sequence[Mapping[str, float]]], score: str) -> tuple[list[float], list[float]]:
    places = dict(
        sorted(grouped((p for run in runs for p in run if score in p), lambda p: p["place"]).items())
    )
    means = [
        np.average([p[score] for p in same], weights=[p["nodes"] for p in same]) for same in places.values()
    ]
    return list(places), list(map(float, means))


def _name_places(axes: Axes, part: str, first: Mapping[str, Any]) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    names = first.get("class_names", ())
    if part == "degree":
        axes.xaxis.set_major_formatter(lambda band, _: f"{2 ** max(int(band), 0) // 2}")
        axes.set_xlabel("neighbours, from this number to the next power of 2")
    elif 0 < len(names) <= _MOST_NAMED:
        short = [literal(name[:8]) for name in names]
        axes.set_xticks(range(len(names)), short, rotation=30 * (sum(map(len, short)) > 30), fontsize=8)


def _percent(share: float, place: Any) -> str:
    return f"{100 * share:zg}%"


def _promise(axes: Axes, first: Mapping[str, Any], score: str) -> dict[str, Any]:
    bound = first["promise"].get(score)
    return {} if bound is None else {"promised": axes.axhline(bound, color=GREY, linestyle="--", linewidth=1)}


def _plot_curves(runs: dict[str, list[Any]], first: Mapping[str, Any]) -> tuple[Figure, dict[str, Any]]:
    volume, score = ("answered", "error") if first["form"] == "answers" else ("flagged", "precision")
    figure, (axes,) = panels(1, (4.6, 2.8))
    style, chosen = styles(runs), []
    handles: dict[str, Any] = {}
    for name, each in runs.items():
        colour, curves = (
            style[name]["color"],
            [c for c in runs_with(each, "diagnostics", needs=_RESULTS) if c["right"]],
        )
        if curves:
            right = np.mean([curve["right"] for curve in curves], axis=0)
            (handles[name],) = axes.plot(
                curves[0]["volume"], 1 - right if score == "error" else right, color=colour
            )
        points = [(run[volume], run[score]) for run in each if score in run]
        if points:
            handles["chosen threshold"] = axes.scatter(
                *zip(*points, strict=True), color=colour, edgecolor="black", zorder=3
            )
        chosen += [share for share, _ in points]
    if score == "precision" and 0 < max(chosen, default=0) < _RARE:
        axes.set_xscale("log")
        axes.set_xlim(min(chosen) / 10, 1)
    axes.xaxis.set_major_formatter(_percent)
    axes.yaxis.set_major_formatter(_percent)
    axes.set(xlabel=f"share of nodes {volume}", ylabel=score)
    title(axes, "risk against coverage" if score == "error" else "precision against volume")
    return figure, handles | _promise(axes, first, score)
