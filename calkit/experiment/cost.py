"""The time and memory that a block of code takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_SAMPLE_SECONDS = 0.02


@contextmanager
def measured(device: torch.device) -> Iterator[dict[str, float]]:
    """Yields a dict that gets `fit_seconds` and `peak_memory_mb` when the block ends."""
    cost: dict[str, float] = {}
    with _device_peak(device) if device.type == "cuda" else _resident_peak() as peak:
        start = time.perf_counter()
        yield cost
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        cost["fit_seconds"] = time.perf_counter() - start
    cost["peak_memory_mb"] = max(peak) / 1e6


@contextmanager
def _device_peak(device: torch.device) -> Iterator[list[int]]:
    peak: list[int] = []
    torch.cuda.reset_peak_memory_stats(device)
    yield peak
    peak.append(torch.cuda.max_memory_allocated(device))


@contextmanager
def _resident_peak() -> Iterator[list[int]]:
    """Sampled, since the system's own high-water mark covers the whole life of the process."""
    process, finished = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        stop = False
        while not stop:
            stop = finished.wait(_SAMPLE_SECONDS)
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        finished.set()
        watcher.join()
