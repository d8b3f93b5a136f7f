"""Assembles the commands, and turns bad input into one message and exit status 2."""

import functools
import gc
import importlib
import sys
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from calkit.cli.files import NAMING_COLUMNS
from calkit.errors import InputError
from calkit.utils.pyg import hide_pyg_warnings

app = typer.Typer(
    help="Trustworthy probabilities for graph neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"calkit {version('calkit')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _import_torch() -> None:
    """Keep torch's objects from the garbage collector, which would search them for half a second in all.

    Only they are frozen: what plugins and other libraries make later is finalised at exit as usual.
    """
    if "torch" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("torch")
            gc.freeze()
        finally:
            gc.enable()


def _with_torch(command: Callable[..., None]) -> Callable[..., None]:
    """torch loads only after the arguments are parsed, so that help and usage errors come at once."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        _import_torch()
        command(**arguments)

    return run


for _name in ("run", "fit", "apply", "evaluate", "plugins", "check", "doctor"):
    epilog = NAMING_COLUMNS if _name in ("run", "fit", "apply", "evaluate") else None
    app.command(epilog=epilog)(_with_torch(getattr(importlib.import_module(f"calkit.cli.{_name}"), _name)))


def main(arguments: list[str] | None = None) -> None:
    show_once = functools.cache(lambda text: print(f"Warning: {text}", file=sys.stderr))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: show_once(str(message))
        hide_pyg_warnings()
        try:
            app(arguments, prog_name="calkit")
        except (InputError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
