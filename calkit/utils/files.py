"""Writing a file so that it appears whole or not at all."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calkit.errors import InputError


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path with the same suffix to write to; it replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}{''.join(target.suffixes[-2:])}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = _permissions(target)  # a private file stays private
        draft.touch(0o666 if mode is None else 0o600)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    try:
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
