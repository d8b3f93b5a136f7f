"""The report as one HTML page that loads nothing from anywhere else."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from calkit.report import tables
from calkit.report.calibration_plots import plot_degree, plot_reliability
from calkit.report.decision_plots import plot_decisions
from calkit.report.evaluation import comparison_table, evaluation_legend
from calkit.report.expert_plots import plot_expert_graph, plot_expert_selection, plot_gate_weights
from calkit.report.summary import (
    UNCALIBRATED,
    Comparison,
    Method,
    Row,
    Setting,
    failure_lines,
    grouped,
    shift_name,
    warning_lines,
)
from calkit.report.sweep_plots import plot_costs, plot_learning_curves
from calkit.report.verdict import verdict_tables

# Tables hold everything. Figures are limited, so that a large sweep is quick to write and to open.
PLOTTED_SETTINGS, PLOTTED_METHODS, PLOTTED_SHIFTS = 30, 8, 4
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "calkit", "axes.labelsize": 9}
_EXPERT_PLOTS = {
    "selected": plot_expert_selection,
    "gate_weights": plot_gate_weights,
    "graph": plot_expert_graph,
}
_DECISION_CAPTIONS = {
    "sets": "Coverage is how often a set holds the true class. It is promised for each class or degree only "
    "if the rule asks for that.",
    "answers": "The error rate among the most confident nodes. Each dot is a run's threshold.",
    "flags": "The precision among the likeliest nodes. Each dot is a run's threshold.",
}


class Picture(NamedTuple):
    heading: str
    caption: str
    images: list[str]


def render_page(results: Mapping[str, Any], settings: Sequence[Setting]) -> str:
    curves = grouped(results.get("curves") or (), lambda curve: (curve["dataset"], curve["classifier"]))
    timed = any(row.get("fit_seconds") for row in results["rows"] if row["calibrator"] != UNCALIBRATED)
    with _page_style():
        pictures = [
            list(_pictures(setting, curves.get((setting.dataset, setting.classifier), [])))
            for setting in settings[:PLOTTED_SETTINGS]
        ]
        costs = _image(plot_costs(results)) if timed else None
    return _template("results.html").render(
        results=results,
        settings=settings,
        verdicts=verdict_tables(settings),
        failures=failure_lines(results),
        pictures=pictures,
        costs=costs,
        tables=tables,
        warning_lines=warning_lines,
    )


def render_scores_page(comparison: Comparison, notes: Sequence[str]) -> str:
    with _page_style():
        pictures = [
            *_calibration_pictures(_diagnostics(comparison.methods), {}),
            *_decision_pictures(comparison),
        ]
    return _template("scores.html").render(
        notes=notes,
        scores=comparison_table(comparison),
        legend=evaluation_legend(comparison),
        group_tables=tables.group_tables(comparison) + tables.decision_tables(comparison),
        pictures=pictures,
    )


def _template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)


@contextmanager
def _page_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _image(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _diagnostics(methods: Sequence[Method]) -> dict[str, list[Any]]:
    runs = {m.name: [row["diagnostics"] for row in m.rows if row.get("diagnostics")] for m in methods}
    return {name: found for name, found in runs.items() if found}


def _plotted(comparison: Comparison) -> list[Method]:
    """The first method, which is the baseline, and the best of the others."""
    first = comparison.methods[0]
    best = [method.name for method in comparison.ranked("nll") if method is not first][: PLOTTED_METHODS - 1]
    return [method for method in comparison.methods if method is first or method.name in best]


def _plotted_shifts(setting: Setting) -> list[str]:
    """The first test set, which is in distribution, and the others on which the baseline does worst."""
    first, *others = setting.shifts
    others.sort(key=lambda shift: -(setting.shifts[shift].methods[0].mean("nll") or 0))
    return [shift for shift in setting.shifts if shift in (first, *others[: PLOTTED_SHIFTS - 1])]


def _calibration_pictures(
    methods: dict[str, list[Any]], shifted: dict[str, dict[str, list[Any]]], remark: str = ""
) -> Iterator[Picture]:
    if methods:
        caption = "Above the diagonal the probabilities are too low, below it too high. "
        caption += "Grey bars are the share of predictions in each bin; hollow dots are bins with few."
        yield Picture("Reliability", f"{caption} {remark}", [_image(plot_reliability(methods, shifted))])
    if on_graph := {name: runs for name, runs in methods.items() if "degree" in runs[0]}:
        caption = "A slope means that nodes of low and of high degree need different corrections."
        yield Picture("Degree", caption, [_image(plot_degree(on_graph))])


def _decision_pictures(comparison: Comparison) -> Iterator[Picture]:
    plotted = [method.name for method in _plotted(comparison)]
    for rule, part in comparison.decisions.items():
        methods = {method.name: method.rows for method in part.methods if method.name in plotted}
        rows = [row for runs in methods.values() for row in runs]
        if rows and all("diagnostics" in row for row in rows):
            caption = _DECISION_CAPTIONS[rows[0]["diagnostics"]["form"]]
            caption += f" {rows[0].get('summary', '')}" * (len(rows) == 1)
            yield Picture(f"Decisions: {rule}", caption, [_image(plot_decisions(methods))])


def _uses_its_gate(row: Row) -> bool:
    """Not if the fit stayed at temperature scaling, or took nothing from the experts under the gate."""
    gains, gated = row.get("expert_gains"), row["diagnostics"]["experts"]["names"]
    return row.get("moved") != 0 and not (gains and all(gains.get(name) == 0 for name in gated))


def _expert_pictures(comparison: Comparison) -> Iterator[Picture]:
    """Those of the best mixture."""
    for method in comparison.ranked("nll"):
        rows = [row for row in method.rows if "experts" in (row.get("diagnostics") or ())]
        runs = [row["diagnostics"] for row in rows if _uses_its_gate(row)]
        heading = f"Experts of {method.name}"
        idle, unused = tables.stayed_at_ts(method), len(rows) - len(runs)
        if unused > method.runs_at_ts:
            idle = f"{method.name} took nothing from its gated experts in {unused} of {len(rows)} runs."
        if rows and not runs:
            yield Picture(heading, f"{idle} Its gate is not used, so not drawn.", [])
        elif runs and (plots := [plot for part, plot in _EXPERT_PLOTS.items() if part in runs[0]["experts"]]):
            caption = (
                "Choices are averaged over runs; the training history and the graph are the first run's."
            )
            caption += f" {idle} Those are left out." * (len(runs) < len(rows))
            yield Picture(heading, caption, [_image(plot(runs)) for plot in plots])
            return


def _pictures(setting: Setting, curves: Sequence[Any]) -> Iterator[Picture]:
    shifts = _plotted_shifts(setting)
    shifted = {shift_name(shift): _diagnostics(setting.shifts[shift].methods) for shift in shifts[1:]}
    remark = "All runs are pooled."
    if len(setting.main.methods) > PLOTTED_METHODS:
        remark += f" Shown are the baseline and the {PLOTTED_METHODS - 1} methods with the lowest NLL."
    if len(setting.shifts) > PLOTTED_SHIFTS:
        remark += f" Figures show the {PLOTTED_SHIFTS - 1} hardest shifts."
    yield from _calibration_pictures(_diagnostics(_plotted(setting.main)), shifted, remark)
    yield from _decision_pictures(setting.main)
    yield from _expert_pictures(setting.main)
    if curves := [curve for curve in curves if curve.get("shift", shifts[0]) in shifts]:
        caption = "The classifier's test scores before calibration, as a mean over runs."
        yield Picture("Learning curves", caption, [_image(plot_learning_curves(curves))])
