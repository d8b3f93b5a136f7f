"""Refusing a job that cannot fit, before it starts."""

import json
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch

from calkit.errors import InputError
from calkit.utils.cgroups import free_by_cgroup

_ALWAYS_FITS = 1 << 28
_CLOCK_SLACK = 1  # seconds: the start of a process is not known more exactly
_claims_folder: ContextVar[Path | None] = ContextVar("claims_folder", default=None)
_limit: ContextVar[float | Path] = ContextVar("limit", default=math.inf)


class TooLarge(InputError):
    """A job needs more of the machine's memory than it may have, so it may yet run with files."""


class _Claim(NamedTuple):
    """What a worker is about to take. The system cannot report it as used before it is."""

    memory: str  # which memory: a device, under certain limits
    needed: float
    capacity: float  # what would be free if no worker had a job


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    return max(min([psutil.virtual_memory().available, *free_by_cgroup().values()]), 0)


def used_bytes() -> int:
    """This process's memory, less what mapped files hold, which the system can take back."""
    import psutil

    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def require_memory(needed: float, device: torch.device, job: str) -> None:
    """`job` begins the error's sentence, as "Fitting gets" and "Applying gets" do."""
    if needed <= _ALWAYS_FITS:
        return None
    if isinstance(limit := _limit.get(), Path):
        return _require_disk(needed, limit, job)
    free, allowed = available_bytes(device), limit - used_bytes() if device.type == "cpu" else math.inf
    if needed > (available := min(free, allowed, _address_space_left(device))):
        advice = "Use a smaller model, a lighter calibrator or a larger machine."
        if _claims_folder.get():
            advice += " Fewer workers may help too."
    elif needed > (available := _claim(needed, free, device)):
        advice = "Other workers have claimed the rest. Run again with fewer; finished cells are kept."
    else:
        return None
    raise (TooLarge if device.type == "cpu" else InputError)(
        f"{job} needs about {needed / 1e9:.1f} GB of memory, but {max(available, 0) / 1e9:.1f} GB is free "
        f"on {device}. {advice}"
    )


def _require_disk(needed: float, folder: Path, job: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory or of files, but {free / 1e9:.1f} GB is free "
            f"in {folder}. Use a smaller model, a lighter calibrator or another --spill."
        )


@contextmanager
def limited_to(limit: float | Path) -> Iterator[None]:
    """Within the block, the process may use so many bytes; or, with a folder, what is free on its disk."""
    token = _limit.set(limit)
    try:
        yield
    finally:
        _limit.reset(token)


@contextmanager
def sharing_memory(folder: Path) -> Iterator[None]:
    """Around a worker's job: its checks allow for the jobs of the workers that were given the same folder."""
    folder /= f"calkit-memory-{platform.node()}"  # machines may share a file system
    token = _claims_folder.set(folder)
    try:
        yield
    finally:
        _claims_folder.reset(token)
        (folder / f"{os.getpid()}.json").unlink(missing_ok=True)


def _address_space_left(device: torch.device) -> float:
    """Under `ulimit -v`, which holds for each process by itself."""
    import psutil

    process = psutil.Process()
    limited = device.type == "cpu" and hasattr(psutil, "RLIMIT_AS")
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if limited else 0
    return limit - process.memory_info().vms if limit > 0 else math.inf


def _claim(needed: float, free: int, device: torch.device) -> float:
    """What the other workers' claims leave. If that is enough, this process's claim is recorded."""
    if (folder := _claims_folder.get()) is None:
        return free
    from filelock import FileLock

    memory = _memory_of(device)
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        others = [claim for claim in _other_claims(folder) if claim.memory == memory]
        capacity = max([free, *(claim.capacity for claim in others)])
        left = capacity - sum(claim.needed for claim in others)
        if needed <= left:
            (folder / f"{os.getpid()}.json").write_text(json.dumps(_Claim(memory, needed, capacity)))
    return left


def _memory_of(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return " ".join(map(str, free_by_cgroup()))


def _other_claims(folder: Path) -> Iterator[_Claim]:
    """A killed worker leaves its file behind, and a later process may get its number."""
    import psutil

    for file in folder.glob("*.json"):
        with suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(int(file.stem))
            is_writer = process.create_time() <= file.stat().st_mtime + _CLOCK_SLACK
            if process.pid != os.getpid() and is_writer and process.status() != psutil.STATUS_ZOMBIE:
                yield _Claim(*json.loads(file.read_text()))
