"""What calkit raises and warns."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Something that the caller passed cannot be used. The message names the cause."""


class PluginError(InputError):
    """A plugin cannot be loaded or breaks its contract."""


class CalibrationWarning(UserWarning):
    """The result is usable but doubtful."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error: the choice closest to `word`, or nothing if none is close."""
    closest = difflib.get_close_matches(str(word).lower(), list(choices), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def listing(names: Sequence[object], most: int = 8) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(str(name)[:60]) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
