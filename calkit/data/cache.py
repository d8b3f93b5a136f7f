"""Where downloads and generated graphs are kept."""

import os
from pathlib import Path

import platformdirs

from calkit.errors import InputError


def cache_dir(name: str) -> Path:
    """The folder `name` under $CALKIT_CACHE, or under the user's cache. It is created."""
    root = os.environ.get("CALKIT_CACHE") or platformdirs.user_cache_dir("calkit")
    folder = Path(root).expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the cache {folder}: {error.strerror}. Set CALKIT_CACHE.") from error
    return folder
