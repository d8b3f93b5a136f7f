"""A progress bar for long work."""

import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_hidden = ContextVar("hidden", default=False)


def progress[Step](steps: Sequence[Step], description: str, *, show: bool = True) -> Iterable[Step]:
    """The steps. If standard error is a terminal, a bar there shows how far they have come."""
    # Workers share their parent's terminal, where their bars would overwrite one another.
    if not show or _hidden.get() or multiprocessing.parent_process() is not None:
        return steps
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(steps, description, console=console, transient=True) if console.is_interactive else steps


@contextmanager
def hidden_progress() -> Iterator[None]:
    """For a caller that is to be quiet, or that has a bar of its own."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)
