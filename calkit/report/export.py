"""The report's files: CSV, Markdown and LaTeX tables, and the page."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calkit.report.page import render_page, render_scores_page
from calkit.report.summary import Comparison, Row, failure_lines, settings_of, summarize
from calkit.report.tables import (
    WINNER_RULE,
    Cell,
    Table,
    detail_tables,
    legend_of,
    overview_tables,
    score_table,
)
from calkit.report.verdict import verdict_tables
from calkit.utils.files import atomic_path

_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
    | {"†": r"\textsuperscript{\dag}"}
)


def write_report(results: Mapping[str, Any], out_dir: str | os.PathLike[str]) -> list[Path]:
    """Write summary.csv, runs.csv, summary.md, summary.tex and report.html; return their paths."""
    settings = settings_of(results)
    details = [table for setting in settings for table in (score_table(setting), *detail_tables(setting))]
    verdict, tables = verdict_tables(settings), overview_tables(settings) + details
    scalars = [{k: v for k, v in row.items() if not isinstance(v, dict | list)} for row in results["rows"]]
    # The page comes last: whatever happens to a figure, the tables are there.
    renderers = {
        "summary.csv": lambda: _csv(summarize(results)),
        "runs.csv": lambda: _csv(scalars),
        "summary.md": lambda: _markdown(verdict, tables, legend_of(settings), failure_lines(results)),
        "summary.tex": lambda: _latex(verdict + tables),
        "report.html": lambda: render_page(results, settings),
    }
    for name, render in renderers.items():
        _write(Path(out_dir, name), render())
    return [Path(out_dir, name) for name in renderers]


def write_scores_report(
    path: str | os.PathLike[str],
    scores: Mapping[str, Row],
    *,
    diagnostics: Mapping[str, Row] | None = None,
    notes: Sequence[str] | str = (),
) -> Path:
    """Write one evaluation as an HTML page, and return its path.

    Args:
        path: The file to write.
        scores: Results of `calkit.evaluate` by name, such as "before" and "after". Each may have "groups",
            and "intervals" as {score: [low, high]}.
        diagnostics: Results of `diagnostics` under the same names; they add the figures.
        notes: Lines of plain text that open the page. The first is set larger.
    """
    drawn = {name: {"diagnostics": found} for name, found in (diagnostics or {}).items()}
    comparison = Comparison.of_scores({name: {**row, **drawn.get(name, {})} for name, row in scores.items()})
    _write(Path(path), render_scores_page(comparison, [notes] if isinstance(notes, str) else notes))
    return Path(path)


def _write(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def _csv(records: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: _no_formula(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def _no_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def _with_floor(cell: Cell, bold: str) -> str:
    return (bold.format(cell.value) if cell.wins else cell.value) + (f" ({cell.floor})" if cell.floor else "")


def _markdown(verdict: list[Table], tables: list[Table], legend: str, failures: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = ["# Calibration results", "", f"{legend} **Bold**: {WINNER_RULE}"]
    for table in verdict + tables:
        lines += ["", f"## {escaped(table.title)}", ""]
        lines.append(line(["", *(escaped(column.heading) for column in table.columns)]))
        lines.append(line(["---", *["--:"] * len(table.columns)]))
        for name, cells in table.rows:
            lines.append(line([escaped(name), *(_with_floor(cell, "**{}**") for cell in cells)]))
        lines += ["", escaped(table.remark)] * bool(table.remark)
        lines += ["", escaped(table.legend)] * (table in verdict)
    if failures:
        lines += ["", "## Failed", "", *(f"- {escaped(failure)}" for failure in failures)]
    return "\n".join(lines) + "\n"


def _caption(table: Table) -> str:
    has_winner = any(cell.wins for column in table.columns for cell in column.cells)
    parts = f"{table.title}.", table.remark, table.legend, f"Bold: {WINNER_RULE}" * has_winner
    return " ".join(filter(None, parts))


def _latex_labels(tables: list[Table]) -> list[str]:
    """The words of each title, less the number of runs, so that a reference outlives a longer run."""
    titles = (re.sub(r", \d+ runs?$| \(floor\)", "", table.title).lower() for table in tables)
    labels = ["-".join(re.findall("[a-z0-9]+", title)) for title in titles]
    # No title gives a colon, so a numbered label is never another table's.
    return [f"{label}:{i + 1}" if labels.index(label) < i else label for i, label in enumerate(labels)]


def _latex(tables: list[Table]) -> str:
    def line(cells: list[str]) -> str:
        return "    " + " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table, label in zip(map(Table.essentials, tables), _latex_labels(tables), strict=True):
        lines += ["", r"\begin{table}", r"  \centering\small"]
        lines += [rf"  \caption{{{_caption(table).translate(_LATEX)}}}", rf"  \label{{tab:{label}}}"]
        lines += [rf"  \begin{{tabular}}{{l{'r' * len(table.columns)}}}", r"    \toprule"]
        lines += [
            line(["", *(column.heading.translate(_LATEX) for column in table.columns)]),
            r"    \midrule",
        ]
        for name, cells in table.rows:
            numbers = (_with_floor(cell, r"\textbf{{{}}}").replace("±", r"$\pm$") for cell in cells)
            lines.append(line([name.translate(_LATEX), *numbers]))
        lines += [r"    \bottomrule", r"  \end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"
