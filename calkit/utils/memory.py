"""Refusing a job that cannot fit, before it starts."""

from contextlib import suppress
from pathlib import Path

import torch

from calkit.errors import InputError

_ALWAYS_FITS = 1 << 28


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    limits, used = [psutil.virtual_memory().available], psutil.Process().memory_info()
    # A container's limit, and `ulimit -v`, are not part of what the machine reports.
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(limit - used.vms)
    return max(min(limits), 0)


def require_memory(needed: float, device: torch.device, job: str) -> None:
    if needed > _ALWAYS_FITS and needed > (available := available_bytes(device)):
        raise InputError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory, but {available / 1e9:.1f} GB is free "
            f"on {device}. Use a smaller model, a lighter calibrator or a larger machine."
        )
