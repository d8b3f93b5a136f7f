"""The report's files: CSV, Markdown and LaTeX tables, and the page."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calkit.report.page import render_page
from calkit.report.summary import failure_lines, settings_of, summarize
from calkit.report.tables import LEGEND, WINNER_RULE, Cell, Table, all_tables
from calkit.utils.files import atomic_path

_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
)


def write_report(results: Mapping[str, Any], out_dir: str | os.PathLike[str]) -> list[Path]:
    """Write summary.csv, runs.csv, summary.md, summary.tex and report.html; return their paths."""
    settings = settings_of(results)
    tables, failures = all_tables(settings), failure_lines(results)
    scalars = [{k: v for k, v in row.items() if not isinstance(v, dict | list)} for row in results["rows"]]
    # The page comes last: whatever happens to a figure, the tables are there.
    renderers = {
        "summary.csv": lambda: _csv(summarize(results)),
        "runs.csv": lambda: _csv(scalars),
        "summary.md": lambda: _markdown(tables, failures),
        "summary.tex": lambda: _latex(tables),
        "report.html": lambda: render_page(results, settings),
    }
    for name, render in renderers.items():
        with atomic_path(Path(out_dir, name)) as draft:
            draft.write_text(render(), encoding="utf-8", newline="")
    return [Path(out_dir, name) for name in renderers]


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


def _markdown(tables: list[Table], failures: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = ["# Calibration results", "", f"{LEGEND} **Bold**: {WINNER_RULE}"]
    for table in tables:
        lines += ["", f"## {escaped(table.title)}", ""]
        lines.append(line(["", *(escaped(column.heading) for column in table.columns)]))
        lines.append(line(["---", *["--:"] * len(table.columns)]))
        for name, cells in table.rows:
            lines.append(line([escaped(name), *(_with_floor(cell, "**{}**") for cell in cells)]))
        lines += ["", escaped(table.remark)] * bool(table.remark)
    if failures:
        lines += ["", "## Failed", "", *(f"- {escaped(failure)}" for failure in failures)]
    return "\n".join(lines) + "\n"


def _latex(tables: list[Table]) -> str:
    def line(cells: list[str]) -> str:
        return "    " + " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}.", f"% {LEGEND}".replace("±", "+-"), f"% Bold: {WINNER_RULE}"]
    for table in map(Table.essentials, tables):
        lines += [
            "",
            r"\begin{table}",
            r"  \centering\small",
            rf"  \caption{{{table.title.translate(_LATEX)}}}",
        ]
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
