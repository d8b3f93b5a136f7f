"""A progress bar on a terminal, and a line for each step anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from calkit.utils.progress import hidden_progress


class Steps:
    def __init__(self, bar: Progress, total: int) -> None:
        self.bar, self.task, self.total, self.reused = bar, bar.add_task("", total=total), total, 0

    def start(self, what: str) -> None:
        self.bar.update(self.task, description=what)

    def finish(self, what: str) -> None:
        self.skip(1)
        if self.bar.disable:
            self.bar.console.print(f"[{self.bar.tasks[0].completed:.0f}/{self.total}] {what}", soft_wrap=True)

    def reuse(self) -> None:
        self.reused += 1
        self.skip(1)

    def skip(self, count: int) -> None:
        self.bar.advance(self.task, count)


@contextmanager
def progress_bar(total: int, *, show: bool) -> Iterator[Steps]:
    console = Console(stderr=True, quiet=not show, markup=False, highlight=False, emoji=False)
    doing = TextColumn("{task.description}", markup=False)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), doing
    live = show and console.is_interactive
    bar = Progress(*columns, console=console, transient=True, disable=not live, redirect_stdout=False)
    with bar, hidden_progress():
        yield (steps := Steps(bar, total))
    if steps.reused:
        console.print(f"{steps.reused} of {total} steps were finished already, and are reused.")
