"""What the tables say. The terminal, Markdown, LaTeX and HTML only differ in how they draw these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from calkit.calibration.prior import base_rate_note
from calkit.experiment.config import NO_SHIFT
from calkit.report.summary import (
    DECISION_MEASURES,
    FEWEST_RUNS,
    KNOWN_MARK,
    LEVEL,
    MEASURES,
    UNCALIBRATED,
    Comparison,
    Method,
    Setting,
    grouped,
    printable,
    shift_name,
)

# A narrow terminal and LaTeX have only the essential scores. Where there is a P(positive), it leads.
_POSITIVE = ("ece_positive", "roc_auc", "average_precision")
_ESSENTIAL = ("accuracy", "map", "nll", "ece", "ece_degree", "changed")
_ESSENTIAL_WITH_POSITIVE = (*_POSITIVE, "map", "nll", "accuracy", "changed")
_FURTHER = ("moved", "ece", "ece_degree", "fit_seconds", "brier", "auroc", "ece_smooth", "peak_memory_mb")

LEGEND = (
    "Mean ± standard deviation over runs; all scores but NLL and Brier in percent. ECE has 10 equal-mass "
    "confidence bins, degree ECE 10 degree bins. The floor, in brackets, is what a perfectly calibrated "
    "model would score on the same test set."
)
POSITIVE_LEGEND = (
    "P(positive) ECE compares the probability of the positive class with its frequency, in bins that are "
    "finer near 0 and 1."
)
_LEGEND_IF_PRESENT = {
    "ece_positive": f"{POSITIVE_LEGEND} AP is average precision.",
    "moved": "Moved from TS is the mean total-variation distance from temperature scaling's probabilities.",
    "decisions": "A rule's scores are on the test items that did not set its threshold.",
    "reads_known": f"{KNOWN_MARK} reads the known labels of other nodes, which the rest do not.",
}
DECISION_LEGEND = (
    "All but the set size are in percent. One class is the share of sets that have just one, and certified "
    "the share of runs whose labels were enough for the guarantee."
)
WINNER_RULE = f"better than every other method by a paired t-test (p < {LEVEL}; needs {FEWEST_RUNS} runs)."


class Cell(NamedTuple):
    mean: str = "-"
    spread: str = ""
    floor: str = ""
    wins: bool = False
    bar: float | None = None
    """For a score that should be low: its share of the worst method's."""
    interval: str = ""

    @property
    def value(self) -> str:
        text = f"{self.mean}±{self.spread}" if self.spread else self.mean
        return f"{text} [{self.interval}]" if self.interval else text


class Column(NamedTuple):
    heading: str
    cells: list[Cell]
    essential: bool = True


@dataclass
class Table:
    title: str
    names: list[str]
    columns: list[Column]
    remark: str = ""
    legend: str = ""
    """How to read it, for where it stands alone."""

    @property
    def rows(self) -> list[tuple[str, list[Cell]]]:
        return [(name, [column.cells[i] for column in self.columns]) for i, name in enumerate(self.names)]

    def essentials(self) -> Self:
        return replace(self, columns=[column for column in self.columns if column.essential])


def legend_of(settings: Sequence[Setting]) -> str:
    rows = [row for setting in settings for row in setting.rows]
    extras = [text for key, text in _LEGEND_IF_PRESENT.items() if any(row.get(key) for row in rows)]
    return " ".join([LEGEND, *extras])


def shown_keys(comparison: Comparison, keys: Iterable[str]) -> list[str]:
    """Those that it has. In a multi-label task two scores would only repeat mAP and ROC AUC."""
    repeats = ("average_precision", "auroc") if comparison.has("map") else ()
    return [key for key in dict.fromkeys(keys) if key not in repeats and comparison.has(key)]


def _essential_keys(comparison: Comparison) -> list[str]:
    return shown_keys(comparison, _ESSENTIAL_WITH_POSITIVE if comparison.has("ece_positive") else _ESSENTIAL)


def _headline_keys(comparison: Comparison) -> list[str]:
    """The few scores that each get a table of their own, by test set or by group."""
    quality = "map" if comparison.has("map") else "accuracy"
    keys = (*_POSITIVE, "map", "nll") if comparison.has("ece_positive") else (quality, "nll", "ece")
    return shown_keys(comparison, keys)


def number(value: float | None, key: str, more_decimals: int = 0) -> str:
    if value is None:
        return ""
    score = MEASURES[key]
    return f"{value * (100 if score.percent else 1):.{score.decimals + more_decimals}f}"


def _cell(comparison: Comparison, method: Method | None, key: str) -> Cell:
    if method is None or not method.values(key):
        return Cell()
    score, worst = MEASURES[key], comparison.ranked(key)[-1].mean(key) or 0
    # With a rare class these two are small.
    more = key in ("nll", "brier") and comparison.has("ece_positive")
    return Cell(
        number(method.typical(key), key, more),
        number(method.spread(key), key, more) if score.better else "",
        number(method.mean(score.floor), key) if score.floor else "",
        comparison.winners.get(key) is method,
        (method.mean(key) or 0) / worst if worst and score.better == "lower" else None,
    )


def _cells_by_name(comparison: Comparison, names: Iterable[str], key: str) -> list[Cell]:
    methods = {method.name: method for method in comparison.methods}
    return [_cell(comparison, methods.get(name), key) for name in names]


def labels_by_name(comparisons: Iterable[Comparison]) -> dict[str, str]:
    """Each method's name, and its label; that has its mark if it has it anywhere."""
    methods = [method for comparison in comparisons for method in comparison.methods]
    return {m.name: m.name for m in methods} | {m.name: m.label for m in methods if m.reads_known}


def _heading(key: str) -> str:
    title = "AP" if key == "average_precision" else MEASURES[key].title
    return title + (" (floor)" if MEASURES[key].floor else "")


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def finding(setting: Setting) -> str:
    """The table's main result in a sentence or two."""
    ranking = setting.main.ranked("nll")
    if len(ranking) < 2:
        return ""
    best, *others = ranking
    baseline = setting.main.find(UNCALIBRATED) or best
    text = f"{best.name} has the lowest NLL, {number(best.mean('nll'), 'nll')}"
    if baseline is not best:
        loss = f" with {baseline.name} and" * (len(setting.losses) > 1)
        text += f" against {number(baseline.mean('nll'), 'nll')}{loss} without calibration"
    if setting.runs < FEWEST_RUNS:
        return f"{text}. It takes {FEWEST_RUNS} runs to test whether that is more than chance."
    if close := [method.name for method in others if not best.beats(method, "nll")]:
        more = f" and {len(close) - 3} more" if len(close) > 3 else ""
        return f"{text}, but {setting.runs} runs do not separate it from {', '.join(close[:3])}{more}."
    return f"{text}, and a paired test puts it ahead of every other method."


def stayed_at_ts(method: Method) -> str:
    runs = len(method.rows)
    when = f" in {method.runs_at_ts} of {runs} runs" * (runs > 1)
    return f"{method.name} stayed at temperature scaling{when}."


def _movement(methods: Sequence[Method]) -> list[str]:
    """How far the fits moved from temperature scaling, in words, since a narrow table lacks that column."""
    moves = [f"{m.name} {number(m.mean('moved'), 'moved')}%" for m in methods if m.mean("moved")]
    stayed = [stayed_at_ts(method) for method in methods if method.runs_at_ts]
    return [f"Moved from TS: {', '.join(moves)}."] * bool(moves) + stayed


def _base_rate(setting: Setting) -> list[str]:
    """Only links have one. It is the mean over runs."""
    rates = [row["base_rate"] for row in setting.rows if "base_rate" in row]
    return [base_rate_note(np.mean(rates, axis=0).tolist())] if rates else []


def score_table(setting: Setting) -> Table:
    """Methods by scores, on the first test set."""
    comparison = setting.main
    methods, essential = comparison.methods, _essential_keys(comparison)
    names = [
        method.label + (f" ({count_of(len(method.rows), 'run')})" if len(method.rows) < setting.runs else "")
        for method in methods
    ]
    columns = [
        Column(_heading(key), [_cell(comparison, method, key) for method in methods], key in essential)
        for key in shown_keys(comparison, (*essential, *_FURTHER))
    ]
    remark = " ".join([finding(setting), *_movement(methods), *_base_rate(setting)]).strip()
    title = f"{setting.name}, {count_of(setting.runs, 'run')}"
    return Table(title, names, columns, remark, legend_of([setting]))


def shift_tables(setting: Setting) -> list[Table]:
    """Methods by test sets, one table for each of a few scores; none if there is only one test set."""
    if len(setting.shifts) == 1:
        return []
    names = labels_by_name(setting.shifts.values())
    return [
        Table(
            f"{setting.name}: {_heading(key)} under shift",
            list(names.values()),
            [Column(shift_name(shift), _cells_by_name(c, names, key)) for shift, c in setting.shifts.items()],
            legend=legend_of([setting]),
        )
        for key in _headline_keys(setting.main)
    ]


def _by_methods(rows: Sequence[Comparison], labels: dict[str, str], key: str) -> list[Column]:
    """A column for each method, with a cell for each of `rows`."""
    cells = [_cells_by_name(comparison, labels, key) for comparison in rows]
    return [Column(label, [row[i] for row in cells]) for i, label in enumerate(labels.values())]


def group_tables(comparison: Comparison, most: int | None = None) -> list[Table]:
    """Groups by methods, one table for each of a few scores; for a single method, groups by scores.

    Of more than `most` groups, they show those where the last method is furthest above its noise floor.
    """
    groups, remark = comparison.groups, ""
    if not groups:
        return []
    if most is not None and len(groups) > most:
        which = "are furthest above their noise floor" if comparison.has("nll") else "come first by name"
        remark = f"These are the {most} of {len(groups):,} groups that {which}."
        groups = dict(sorted(groups.items(), key=lambda pair: -_excess_error(pair[1]))[:most])
    names, parts = list(map(printable, groups)), list(groups.values())
    keys = _headline_keys(comparison) or shown_keys(
        comparison, (key for key in MEASURES if key != "certified")
    )
    if len(comparison.methods) == 1:
        columns = [Column(_heading(key), [_cell(c, c.methods[0], key) for c in parts]) for key in keys]
        return [Table("Scores by group", names, columns, remark)]
    labels = labels_by_name([comparison])
    return [
        Table(f"{_heading(key)} by group", names, _by_methods(parts, labels, key), remark) for key in keys
    ]


def _excess_error(comparison: Comparison) -> float:
    method, key = comparison.methods[-1], comparison.leading_error
    return (method.mean(key) or 0) - (method.mean(f"{key}_floor") or 0)


def decision_tables(comparison: Comparison, most_groups: int | None = None) -> list[Table]:
    """For each rule, methods by scores, and then its scores by group."""
    tables = []
    for rule, part in comparison.decisions.items():
        columns = [
            Column(_heading(key), [_cell(part, method, key) for method in part.methods])
            for key in shown_keys(part, DECISION_MEASURES)
        ]
        rows, title = [row for method in part.methods for row in method.rows], printable(rule)
        remark = printable(rows[0].get("summary", "")) if len(rows) == 1 else ""
        tables.append(
            Table(title, [method.name for method in part.methods], columns, remark, DECISION_LEGEND)
        )
        tables += [replace(t, title=f"{title}: {t.title}") for t in group_tables(part, most_groups)]
    return tables


def expert_tables(setting: Setting) -> list[Table]:
    """For each mixture, how much worse its held-out loss is without each of its experts."""
    legend = "The rise in held-out loss without the expert: mean ± standard deviation over runs."
    tables = []
    for method in setting.main.methods:
        pairs = (pair for row in method.rows for pair in (row.get("expert_gains") or {}).items())
        if gains := grouped(pairs, lambda pair: pair[0]):
            runs = [np.array([gain for _, gain in found], dtype=float) for found in gains.values()]
            rises = [Cell(f"{x.mean():z.4f}", f"{x.std(ddof=1):.4f}" if len(x) > 1 else "") for x in runs]
            helped = [Cell(f"{np.count_nonzero(x > 0)} of {len(x)}") for x in runs]
            columns = [Column("rise in held-out loss without it", rises), Column("runs it helped", helped)]
            title = f"{setting.name}: experts of {method.name}"
            tables.append(Table(title, list(map(printable, gains)), columns, legend=legend))
    return tables


def detail_tables(setting: Setting, most_groups: int | None = None) -> list[Table]:
    """What follows a setting's `score_table`."""
    by_group = [
        replace(table, title=f"{setting.name}: {table.title}", legend=legend_of([setting]))
        for table in group_tables(setting.main, most_groups)
    ]
    decisions = [
        replace(table, title=f"{setting.name}{f', {shift_name(shift)}' * (shift != NO_SHIFT)}: {table.title}")
        for shift, comparison in setting.shifts.items()
        for table in decision_tables(comparison, most_groups)
    ]
    return shift_tables(setting) + by_group + decisions + expert_tables(setting)


def overview_tables(settings: Sequence[Setting]) -> list[Table]:
    """Datasets by methods, like the GETS paper's Table 2; none if there is only one setting."""
    tables = []
    for key in (*_POSITIVE, "nll", "ece", "ece_degree"):
        scored = [setting for setting in settings if setting.main.has(key)]
        if len(scored) > 1:
            rows = [setting.main for setting in scored]
            columns = _by_methods(rows, labels_by_name(rows), key)
            legend = f"Each method's test score on each dataset and classifier. {legend_of(scored)}"
            tables.append(Table(_heading(key), [s.name for s in scored], columns, legend=legend))
    return tables
