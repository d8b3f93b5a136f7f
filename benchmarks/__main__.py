"""Runs the benchmark and prints its table in Markdown."""

import importlib
import pkgutil
import re
import statistics
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import calkit
from benchmarks.dgl_process import MISSING, has_dgl
from benchmarks.harness import Case, Result, measure


def all_cases() -> Iterator[Case]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name != "__main__":
            yield from getattr(importlib.import_module(f"benchmarks.{module.name}"), "cases", list)()


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1 if seconds * scale < 100 else 0}f} {unit}"


def _row(result: Result) -> str:
    ours, theirs = result.seconds["calkit"], result.seconds[result.peer]
    if result.extra_seconds is None:
        outcome, target = (
            f"{result.ratio:.{1 + (result.ratio < 3)}f}x",
            f"{result.target:.3g}x" if result.target else "",
        )
    else:
        outcome, target = f"{ours - theirs:+.2f} s", f"+{result.extra_seconds:g} s"
    data = result.data + ", one thread" * (result.threads == 1)
    memory = " / ".join(f"{result.megabytes[side]:.0f}" for side in ("calkit", result.peer))
    cells = (
        data,
        _duration(ours),
        result.peer,
        _duration(theirs),
        outcome,
        target + " **missed**" * (not result.met),
    )
    return f"| {' | '.join(cells)} | {memory} |"


def _table(what: str, results: Iterator[Result]) -> Iterator[str]:
    yield f"\n### {what}\n"
    yield "| Input | calkit | Fastest peer | Its time | Ratio | Target | Peak MB, calkit / peer |"
    yield "|---|--:|---|--:|--:|--:|--:|"
    ratios = []
    for result in results:
        ratios += [result.ratio] * (result.extra_seconds is None)
        yield _row(result)
    if len(ratios) > 2:
        yield f"| geometric mean | | | | {statistics.geometric_mean(ratios):.1f}x | | |"


def main(
    only: Annotated[str, typer.Option(help="A regular expression for 'what: input'.")] = "",
    size: Annotated[list[str], typer.Option(help="small, large or huge. Repeatable.")] = ["small", "large"],  # noqa: B006
    budget: Annotated[float, typer.Option(help="Seconds of repeats for each case.")] = 1.0,
    out: Annotated[Path | None, typer.Option(help="Append every side's figures here, as JSON lines.")] = None,
) -> None:
    """Time calkit beside its peers."""
    warnings.simplefilter("ignore")
    cases = [
        case
        for case in all_cases()
        if case.size in size and re.search(only, f"{case.what}: {case.data}", re.I)
    ]
    if not has_dgl() and any(case.device == "cpu" for case in cases):
        print(MISSING)
        cases = [case for case in cases if not case.only_dgl]
    titles = list(dict.fromkeys(case.what for case in cases))

    def measured(case: Case) -> Result:
        with redirect_stdout(sys.stderr):  # some peers print warnings, which would end up in the table
            result = measure(case, budget)
        if out:
            with out.open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        return result

    print(f"Back end: {calkit.backend_name()}")
    for what, group in groupby(
        sorted(cases, key=lambda case: titles.index(case.what)), lambda case: case.what
    ):
        for line in _table(what, map(measured, group)):
            print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
