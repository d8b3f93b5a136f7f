"""A progress bar for long work."""

from collections.abc import Iterable, Sequence


def progress[Step](steps: Sequence[Step], description: str, *, show: bool = True) -> Iterable[Step]:
    """The steps. If standard error is a terminal, a bar there shows how far they have come."""
    if not show:
        return steps
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(steps, description, console=console, transient=True) if console.is_interactive else steps
