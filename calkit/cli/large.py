"""`--memory`, `--spill` and `--scheduler`: a command that does not fit runs with its arrays in files."""

import functools
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calkit.errors import CalibrationWarning, InputError

if TYPE_CHECKING:
    from calkit.io.sizes import Sizes

Memory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Use at most so much memory, such as 2GB. Default: what is free."),
]
Spill = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where a job that does not fit keeps its files. Default: beside --out."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the blocks on this Dask cluster, which must see --spill."),
]

_WITHOUT_EFFECT = ("memory", "spill", "scheduler", "quiet", "report")  # on any step's result
# What a job that spills keeps in memory all the same: torch, DuckDB and a block; and some numbers per node.
_LEAST_BYTES, _BYTES_PER_NODE = 600e6, 100


def as_bytes(size: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?)b?", size.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"--memory takes a size with a unit, such as 2GB or 512MiB, not {size!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def within_memory(command: Callable[..., None]) -> Callable[..., None]:
    """Serves the three options for a command that has them."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        import torch

        from calkit.io.sizes import Sizes
        from calkit.utils.memory import TooLarge, available_bytes, limited_to, used_bytes

        sizes, given = Sizes.of(arguments), arguments["memory"]
        limit = used_bytes() + available_bytes(torch.device("cpu"))
        limit = limit if given is None else min(limit, as_bytes(given))
        # The estimate errs on the high side, so a job that cannot go by blocks is still tried in memory.
        is_covered = not any(arguments[name] for name in ("pairs", "types", "node_type"))
        may_spill = given is not None or (sizes.has_parquet and is_covered)
        if not arguments["scheduler"] and (used_bytes() + sizes.in_memory <= limit or not may_spill):
            try:
                with limited_to(limit):
                    return command(**arguments)
            except TooLarge:
                if not may_spill:
                    raise
            gc.collect()
        with _spilling(arguments, sizes, limit):
            return command(**arguments | {"device": "cpu"})

    return run


@contextmanager
def _spilling(arguments: dict[str, Any], sizes: "Sizes", limit: int) -> Iterator[None]:
    from calkit import spill
    from calkit.utils.memory import limited_to

    if arguments["device"] not in ("auto", "cpu"):
        raise InputError("A job that spills runs on the CPU. Leave out --device, or pass a larger --memory.")
    if limit < (least := _LEAST_BYTES + _BYTES_PER_NODE * sizes.nodes):
        message = f"This job may take up to {least / 1e9:.1f} GB of memory, even with its tables in files."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
    with ExitStack() as stack:
        client = arguments["scheduler"] and stack.enter_context(_dask().connected(arguments["scheduler"]))
        folder = stack.enter_context(spill.Folder.opened(_folder(arguments), _job_hash(arguments, sizes)))
        cluster = _dask().BlockCluster(client, folder) if client else None
        stack.enter_context(limited_to(folder.path.parent))
        stack.enter_context(spill.running(spill.Job(folder, limit, cluster)))
        try:
            yield
        except KeyboardInterrupt:
            typer.echo(f"Finished steps stay in {folder.path}, and the same command resumes them.", err=True)
            raise
    if not arguments["quiet"]:
        again = f" It reused {folder.reused} steps of an earlier run." * bool(folder.reused)
        typer.echo(f"The job ran by blocks, with files in {folder.path.parent}.{again}", err=True)


def _dask() -> Any:
    from calkit.experiment import block_cluster

    return block_cluster


def _folder(arguments: dict[str, Any]) -> Path:
    """One for each output, so that a job with other inputs clears what a killed one left."""
    from calkit.experiment.digest import digest

    out = Path(arguments["out"] or "suspects").absolute()
    return (arguments["spill"] or out.parent) / f".calkit-spill-{digest(os.getuid(), str(out))[:16]}"


def _job_hash(arguments: dict[str, Any], sizes: "Sizes") -> str:
    """Of calkit's code, the options, and the state of each file that they name."""
    from calkit.experiment.digest import code_digest, digest

    others = [Path(path) for path in (arguments.get("model"), *(arguments["plugins"] or ())) if path]
    found = [
        (str(path.resolve()), path.stat()) for path in (*sizes.files, *others) if os.access(path, os.F_OK)
    ]
    states = [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in found]
    options = {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    return digest(code_digest(), options, states)
