"""Checks on the paths that a command reads and writes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calkit.errors import InputError

File = str | os.PathLike[str]


def protect_inputs(outputs: Iterable[File], inputs: Iterable[File | None]) -> None:
    """Refuse an output that is one of the inputs, under any name or link."""
    sources = [path for path in inputs if path is not None and os.access(path, os.F_OK)]
    for output in map(Path, outputs):
        if os.access(output, os.F_OK) and any(output.samefile(source) for source in sources):
            raise InputError(f"The output {output} is also an input. Choose another --out.")


@contextmanager
def blaming(path: File) -> Iterator[None]:
    """Put the file's name in front of whatever goes wrong while it is read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from error
