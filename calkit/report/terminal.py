"""Tables for the terminal. Text goes in as `Text`, so that no name is read as markup."""

import re
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from calkit.metrics.catalog import SCORES
from calkit.report.evaluation import comparison_table, evaluation_legend, precise, score_keys
from calkit.report.summary import Comparison, Row, failure_lines, settings_of
from calkit.report.tables import (
    WINNER_RULE,
    Column,
    Table,
    decision_tables,
    detail_tables,
    group_tables,
    legend_of,
    score_table,
)
from calkit.report.verdict import verdict_tables

# Names up to this long are never shortened; the essential scores then just fit in 80 columns.
_NAME_WIDTH = 12
_SHORT_HEADINGS = {f"{title} (floor)": title for title in ("degree ECE", "P(positive) ECE")}
MOST_GROUPS = 40


def print_table(results: Mapping[str, Any], console: Console | None = None) -> None:
    """Print each dataset and classifier's scores over runs, the verdict across them, and what failed."""
    console = console or Console()
    settings = settings_of(results)
    for setting in settings:
        for table in (score_table(setting), *detail_tables(setting, MOST_GROUPS)):
            _print(table, console)
    if settings:
        console.print(Text(f"{legend_of(settings)}\n* {WINNER_RULE}", "dim"))
    for table in verdict_tables(settings):
        console.print()
        _print(table, console)
        console.print(Text(table.legend, "dim"))
    if failures := failure_lines(results):
        console.print(Text("\nFailed", "bold red"))
        for line in failures:
            console.print(Text(line))


def print_scores(scores: Row, console: Console | None = None) -> None:
    """Print the result of `calkit.evaluate` with its groups, each calibration error beside its floor."""
    console, comparison = console or Console(), Comparison.of_scores({"": scores})
    table = _frame()
    table.add_column("score")
    table.add_column("value", justify="right")
    table.add_column("noise floor", justify="right", style="dim")
    table.add_column("key", style="dim")
    for key in score_keys(comparison):
        score = SCORES[key]
        table.add_row(
            score.title, precise(scores[key], key), precise(scores.get(score.floor or ""), key), key
        )
    table.padding = (0, 1)
    console.print(table)
    for detail in (*group_tables(comparison, MOST_GROUPS), *decision_tables(comparison, MOST_GROUPS)):
        console.print()
        _print(detail, console)


def print_comparison(scores: Mapping[str, Row], console: Console | None = None) -> None:
    """Print named results of `calkit.evaluate` side by side, such as "before" and "after".

    One that has "intervals", as {score: [low, high]}, shows them.
    """
    console, comparison = console or Console(), Comparison.of_scores(scores)
    for table in (comparison_table(comparison), *group_tables(comparison, MOST_GROUPS)):
        _print(table, console)
    console.print(Text(evaluation_legend(comparison), "dim"))
    for table in decision_tables(comparison, MOST_GROUPS):
        console.print()
        _print(table, console)


def _frame() -> RichTable:
    return RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)


def _texts(column: Column) -> list[Text]:
    """A column's heading and cells, with the digits lined up."""
    marked = any(cell.wins for cell in column.cells)
    floor_width = max(len(cell.floor) for cell in column.cells)
    texts = [Text(_SHORT_HEADINGS.get(column.heading, column.heading))]
    for cell in column.cells:
        text = Text.assemble((cell.value + "*", "bold green") if cell.wins else cell.value + " " * marked)
        if floor_width:
            text.append(
                f"({cell.floor})".rjust(floor_width + 3 - marked)
                if cell.floor
                else " " * (floor_width + 3 - marked),
                "dim",
            )
        texts.append(text)
    return texts


def _width(column: Column) -> int:
    return 1 + max(text.cell_len for text in _texts(column))


def _shortened(names: list[str], width: int) -> tuple[list[str], list[str]]:
    """Names of at most `width`, and footnotes with those that had to be cut."""
    short: list[str] = []
    notes: list[str] = []
    for name in names:
        if cell_len(name) > width:
            mark = f" [{len(notes) + 1}]"
            notes.append(f"{mark} {name}")
            name = re.sub(r":\S*", "", name)[: width - len(mark)].rstrip() + mark
        short.append(name)
    return short, notes


def _pages(columns: list[Column], room: int) -> list[list[Column]]:
    """Columns that fit side by side. Essential ones spill into another table; the rest are dropped."""
    pages: list[list[Column]] = [[]]
    for column in columns:
        if sum(map(_width, [*pages[-1], column])) <= room or not pages[-1]:
            pages[-1].append(column)
        elif column.essential:
            pages.append([column])
    return pages


def _print(table: Table, console: Console) -> None:
    spare = console.width - sum(map(_width, table.essentials().columns))
    names, notes = _shortened(table.names, spare if spare >= _NAME_WIDTH else 2 * _NAME_WIDTH)
    room = console.width - max(map(cell_len, names))
    console.print(Text(table.title, "bold"))
    for columns in _pages(table.columns, room):
        frame = _frame()
        frame.add_column()
        gap = min((room - sum(map(_width, columns))) // max(len(columns), 1), 2)
        frame.padding = (0, 0, 0, max(gap, 0))
        texts = [_texts(column) for column in columns]
        for heading, *_ in texts:
            frame.add_column(heading, justify="right", no_wrap=True)
        for row, name in enumerate(names, 1):
            frame.add_row(Text(name), *(column[row] for column in texts))
        console.print(frame)
    for note in notes:
        console.print(Text(note, "dim"), soft_wrap=True)
    if table.remark:
        console.print(Text(table.remark))
    console.print()
