"""The table of a single evaluation: a row for each score, and a column for each set of predictions."""

from calkit.metrics.catalog import SCORES
from calkit.report.summary import MEASURES, Comparison, Row
from calkit.report.tables import POSITIVE_LEGEND, Cell, Column, Table, shown_keys

_FLOORS = {score.floor for score in SCORES.values()}


def score_keys(comparison: Comparison) -> list[str]:
    """The scores that get a row. A floor stands beside its score."""
    return [key for key in shown_keys(comparison, SCORES) if key not in _FLOORS]


def precise(value: float | None, key: str) -> str:
    if value is None:
        return ""
    return f"{value:.2%}" if MEASURES[key].percent else f"{value:#.4g}"


def _interval(row: Row, key: str) -> str:
    return " to ".join(precise(end, key) for end in row.get("intervals", {}).get(key, ()))


def _floor(row: Row, key: str) -> str:
    return precise(row.get(SCORES[key].floor or ""), key)


def comparison_table(comparison: Comparison) -> Table:
    """A score's intervals have a row below it, and each set's floors a column beside it."""
    sets, names = [method.rows[0] for method in comparison.methods], []
    values: list[list[str]] = []
    floors: list[list[str]] = []
    for key in score_keys(comparison):
        names.append(SCORES[key].title)
        values.append([precise(row.get(key), key) or "-" for row in sets])
        floors.append([_floor(row, key) for row in sets])
        if any(intervals := [_interval(row, key) for row in sets]):
            names.append("  interval")
            values.append(intervals)
            floors.append([""] * len(sets))
    columns = [
        Column(heading, [Cell(line[i]) for line in lines])
        for i, method in enumerate(comparison.methods)
        for heading, lines in ((method.name, values), ("floor", floors))
        if any(line[i] for line in lines)
    ]
    return Table("Scores", names, columns)


def evaluation_legend(comparison: Comparison) -> str:
    parts = (
        "The floor is what a perfectly calibrated model would score on the same rows.",
        POSITIVE_LEGEND * comparison.has("ece_positive"),
        "By group, floors are in brackets, AP is average precision, and all but NLL are in percent."
        * comparison.has("groups"),
    )
    return " ".join(filter(None, parts))
