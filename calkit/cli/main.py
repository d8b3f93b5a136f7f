"""Assembles the commands, and turns bad input into one message and exit status 2."""

import atexit
import functools
import gc
import importlib
import sys
import warnings

import typer

from calkit.errors import InputError

app = typer.Typer(
    help="Trustworthy probabilities for graph neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _name in ("run", "fit", "apply", "evaluate", "plugins", "check", "doctor"):
    app.command()(getattr(importlib.import_module(f"calkit.cli.{_name}"), _name))


def main(arguments: list[str] | None = None) -> None:
    # Collecting torch's objects at exit would take a quarter of a second.
    atexit.register(gc.freeze)
    show_once = functools.cache(lambda text: print(f"Warning: {text}", file=sys.stderr))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: show_once(str(message))
        try:
            app(arguments, prog_name="calkit")
        except (InputError, PermissionError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
