"""Writing a file so that it appears whole or not at all, and so that a failure is one message."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calkit.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the system's refusal into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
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
