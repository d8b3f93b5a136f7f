"""Outputs that appear whole and replace no input, and failures that are one message with the file's name."""

import errno
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calkit.errors import InputError

File = str | os.PathLike[str]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: File) -> Iterator[None]:
    """Turn the system's refusal into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def atomic_path(path: File) -> Iterator[Path]:
    """Yield a path with the same suffix to write to; it replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}{''.join(target.suffixes[-2:])}")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = _permissions(target)  # a private file stays private
        draft.touch(0o666 if mode is None else 0o600)
        try:
            with _noticing_a_full_disk(draft):
                yield draft
            if mode is not None:
                draft.chmod(mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _permissions(file: Path) -> int | None:
    """None if there is no such file. `Path.exists` would also say so of a name that the system refuses."""
    try:
        mode = file.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise OSError(errno.EEXIST, "it exists and is not a plain file")
    return mode & 0o777


@contextmanager
def _noticing_a_full_disk(file: Path) -> Iterator[None]:
    """Raise `OSError` for it. Libraries quote it in errors of their own, hide it, or do not notice it."""
    try:
        yield
    except Exception as error:
        for code in _NO_ROOM:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        _require_room(file)
        raise
    _require_room(file)


def _require_room(file: Path) -> None:
    """A file that was cut short for lack of room cannot grow by another byte."""
    with file.open("ab", buffering=0) as stream:
        size = stream.tell()
        stream.write(b"\0")
        stream.truncate(size)


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def protect_inputs(outputs: Iterable[File], inputs: Iterable[File]) -> None:
    """Refuse an output that is one of the inputs, under any name or link."""
    sources = [path for path in inputs if os.access(path, os.F_OK)]
    for output in map(Path, outputs):
        if os.access(output, os.F_OK) and any(output.samefile(source) for source in sources):
            raise InputError(f"The output {output} is also an input. Choose another --out.")


@contextmanager
def blaming(path: File, damage: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Put the file's name in front of whatever goes wrong while it is read, and of a library's `damage`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from error
    except damage as error:
        raise InputError(f"{path}: it is damaged, or is no table of numbers and text: {error}") from error
