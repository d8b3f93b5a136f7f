"""Options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer


class Backend(StrEnum):
    auto = "auto"
    native = "native"
    portable = "portable"


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        "-p",
        metavar="PLUGIN",
        help="Load a .py file or a module; no:NAME switches an installed plugin off. Repeatable.",
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
BackendOption = Annotated[
    Backend, typer.Option("--backend", help="Compiled kernels (native) or plain torch (portable).")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
