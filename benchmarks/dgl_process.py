"""DGL has no build for today's Pythons, so its side of a contest runs in a process of another environment."""

import atexit
import io
import multiprocessing
import os
import pickle
import subprocess
from collections.abc import Mapping
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import Elsewhere, Side, Timed
from benchmarks.inputs import Job

ROOT = Path(__file__).parent.parent
PYTHON = Path(os.environ.get("CALKIT_DGL_PYTHON", ROOT / ".venv-dgl" / "bin" / "python"))
MISSING = (
    f"DGL is missing: there is no {PYTHON}. Rows are timed without it, so their ratios may be too high, "
    "and those with no other peer are left out. benchmarks/setup-dgl installs it."
)


def has_dgl() -> bool:
    return PYTHON.exists()


def with_dgl_apart(peers: Mapping[str, Side]) -> dict[str, Side]:
    """Moves the peer whose label ends in DGL to its process. It must be made of `benchmarks.plain` alone."""
    return {
        label: _send(side) if label.endswith("DGL") else side
        for label, side in peers.items()
        if has_dgl() or not label.endswith("DGL")
    }


class _WithoutCalkit(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Job):
            return NotImplemented
        return SimpleNamespace, (), vars(value) | {"graph": None, "split": tuple(value.split)}


def _send(side: Side) -> Elsewhere:
    _WithoutCalkit(packed := io.BytesIO(), protocol=5).dump((side, torch.get_num_threads()))
    _ask("load", packed.getvalue())
    return Elsewhere(lambda: Timed(_ask("time")), lambda: _ask("time with memory"))


def _ask(*request: Any) -> Any:
    try:
        _connection().send(request)
        return pickle.loads(_connection().recv_bytes())
    except (EOFError, ConnectionError):
        raise SystemExit(f"DGL's process ({PYTHON}) ended. benchmarks/setup-dgl installs it anew.") from None


@cache
def _connection() -> Connection:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [PYTHON, "-W", "ignore", "-m", "benchmarks.plain.serve", str(theirs.fileno())]
        environment = os.environ | {"DGLBACKEND": "pytorch"}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours
