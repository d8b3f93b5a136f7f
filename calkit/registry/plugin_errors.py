"""Turns what a plugin's code raises into one line that says where to look."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calkit.errors import InputError, PluginError

_FRAMEWORKS = sys.stdlib_module_names | {"calkit", "pluggy", "torch", "torch_geometric"}


@contextmanager
def blaming(name: str, action: str) -> Iterator[None]:
    """Turns whatever a plugin's own code raises into one error that names the plugin."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"The plugin {name} failed {action}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """The error in one line and, unless it is about the input, the last place in its author's own code."""
    if isinstance(error, InputError):
        return str(error)
    places = [
        (Path(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS
    ]
    places = [(file, line) for file, line in places if "site-packages" not in file.parts] or places
    place = f" ({places[-1][0].name}, line {places[-1][1]})" if places else ""
    return f"{type(error).__name__}: {error}{place}"
