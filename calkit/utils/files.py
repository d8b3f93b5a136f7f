"""Writing a file so that it appears whole or not at all."""

import os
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
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it exists and is not a plain file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        # A private file stays private.
        mode = target.stat().st_mode & 0o777 if target.exists() else None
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
