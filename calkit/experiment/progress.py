"""A progress bar on a terminal, and a line for each step anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Advance = Callable[[str | None], None]


@contextmanager
def progress_bar(steps: int, *, show: bool) -> Iterator[Advance]:
    """Yields a function to call after each step, with what was done, or None if there was nothing to do."""
    console = Console(stderr=True, quiet=not show, markup=False, highlight=False, emoji=False)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    live = show and console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task("", total=steps)

        def advance(done: str | None) -> None:
            bar.update(task, advance=1, description=done)
            if done and not live:
                console.print(f"[{bar.tasks[0].completed:.0f}/{steps}] {done}", soft_wrap=True)

        yield advance
