"""The look that all plots share. Figures are made without pyplot, so nothing global changes."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calkit.errors import InputError
from calkit.report.summary import UNCALIBRATED, printable

Diagnostics = Mapping[str, Any]
Runs = Diagnostics | Sequence[Diagnostics]
"""The diagnostics of one run, or of several to be pooled."""

GREY, FAINT = "#6b7280", "#d9dde3"
# Okabe and Ito's colours, which colour-blind readers can tell apart, and three of Paul Tol's.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933"]
_MARKERS = "osD^v"


def literal(text: Any) -> str:
    """`text` as matplotlib must be given it to show it unchanged, and not as a formula."""
    return printable(text).replace("$", r"\$")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A colour and marker for each name; the uncalibrated model is grey."""
    methods = [name for name in dict.fromkeys(names) if name != UNCALIBRATED]
    chosen = {
        name: {"color": colour(i), "marker": _MARKERS[i % len(_MARKERS)]} for i, name in enumerate(methods)
    }
    return {UNCALIBRATED: {"color": GREY, "marker": "x"}} | chosen


def runs_with(runs: Runs, *path: str, needs: str) -> list[Any]:
    """The part at `path` of each run that has one."""
    parts = [runs] if isinstance(runs, Mapping) else list(runs)
    for key in path:
        parts = [part[key] for part in parts if key in part]
    if not parts:
        raise InputError(f"These diagnostics have no {path[-1]!r}: this plot needs {needs}.")
    return parts


def panels(count: int, size: tuple[float, float], columns: int = 4) -> tuple[Figure, list[Axes]]:
    """A grid of `count` axes of `size` inches each.

    The margins are fixed, since a layout engine would draw everything twice.
    """
    if not count:
        raise InputError("There is nothing to plot.")
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    cell_width, cell_height = size[0] + 0.7, size[1] + 0.85
    width, height = columns * cell_width + 0.15, rows * cell_height
    figure = Figure(figsize=(width, height))
    for index in range(count):
        row, column = divmod(index, columns)
        left, bottom = column * cell_width + 0.7, (rows - 1 - row) * cell_height + 0.5
        axes = figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(labelsize=9, color=GREY)
    return figure, figure.axes


def make_room(figure: Figure, left: float = 0, right: float = 0) -> None:
    """Widen the figure by so many inches; its axes keep their size."""
    width = figure.get_figwidth()
    figure.set_figwidth(total := left + width + right)
    for axes in figure.axes:
        x, y, across, up = axes.get_position().bounds
        axes.set_position(((left + x * width) / total, y, across * width / total, up))


def text_width(texts: Iterable[str]) -> float:
    """Inches that are enough for the longest of these at 9 points."""
    return 0.075 * max(map(len, texts))


def legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """A legend to the right of the axes, which it never covers."""
    labels, width = [literal(name) for name in handles], figure.get_figwidth()
    columns = math.ceil(len(labels) / max(int((figure.get_figheight() - 0.4) / 0.19), 1))
    make_room(figure, right=columns * (0.7 + text_width(labels)))
    corner = (width / figure.get_figwidth(), 1 - 0.25 / figure.get_figheight())
    options: dict[str, Any] = {"loc": "upper left", "ncols": columns, "frameon": False, "fontsize": 9}
    figure.legend(list(handles.values()), labels, bbox_to_anchor=corner, **options)


def title(axes: Axes, text: str) -> None:
    """A title at a fixed height, wrapped to the width of its axes."""
    inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    lines = textwrap.wrap(printable(text), int((inches + 0.5) / 0.075))
    size = 9 if len(lines) < 2 else 8
    axes.set_title("\n".join(map(literal, lines[:2])), loc="left", fontsize=size, y=1, pad=4)
