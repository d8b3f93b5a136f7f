"""Assembles the commands, and turns bad input into one message and exit status 2."""

import importlib.util
import sys
import warnings
from typing import Any

import typer

from calkit.errors import InputError

app = typer.Typer(
    help="Trustworthy probabilities for graph neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _group() -> None:
    pass


for _name in ("run", "fit", "apply", "evaluate", "plugins", "check", "doctor"):
    if importlib.util.find_spec(f"calkit.cli.{_name}"):
        app.command()(getattr(importlib.import_module(f"calkit.cli.{_name}"), _name))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="calkit")
        except InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
