"""The table of a single evaluation: a row for each score, and a column for each set of predictions."""

from calkit.metrics.catalog import SCORES
from calkit.report.summary import MEASURES, Comparison, Method
from calkit.report.tables import FLOOR_LEGEND, POSITIVE_LEGEND, Cell, Column, Table, shown_keys

_FLOORS = {score.floor for score in SCORES.values()}


def score_keys(comparison: Comparison) -> list[str]:
    """The scores that get a row. A floor stands beside its score."""
    return [key for key in shown_keys(comparison, SCORES) if key not in _FLOORS]


def precise(value: float | None, key: str) -> str:
    if value is None:
        return ""
    return f"{value:.2%}" if MEASURES[key].percent else f"{value:#.4g}"


def _cell(method: Method, key: str) -> Cell:
    (row,) = method.rows
    if row.get(key) is None:
        return Cell()
    ends = row.get("intervals", {}).get(key, ())
    return Cell(
        precise(row[key], key),
        floor=precise(row.get(SCORES[key].floor or ""), key),
        interval=", ".join(precise(end, key) for end in ends),
    )


def comparison_table(comparison: Comparison) -> Table:
    keys = score_keys(comparison)
    columns = [Column(method.name, [_cell(method, key) for key in keys]) for method in comparison.methods]
    return Table("Scores", [SCORES[key].title for key in keys], columns)


def evaluation_legend(comparison: Comparison) -> str:
    parts = (
        FLOOR_LEGEND,
        "Square brackets hold an interval." * comparison.has("intervals"),
        POSITIVE_LEGEND * comparison.has("ece_positive"),
        "By group, all scores but NLL and Brier are in percent." * comparison.has("groups"),
    )
    return " ".join(filter(None, parts))
