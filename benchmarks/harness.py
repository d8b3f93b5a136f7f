"""Times calkit and its peers in turns, and checks that they compute the same thing.

A benchmark module has `cases()`, which yields `Case`s without building anything.
DGL's process imports this file too, under Python 3.11 and without calkit.
"""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from threadpoolctl import threadpool_limits

Side = Callable[[], Any]
Size = Literal["small", "large", "huge"]
_WARM_UP = 0.02  # seconds: longer than another process's idle threads keep spinning


@dataclass
class Timed:
    """What a side returns if it times itself, as one that reports a single epoch of a fit does."""

    seconds: float
    result: Any = None


@dataclass
class Elsewhere:
    """A side that another process runs and measures."""

    time: Callable[[], Timed]
    time_with_memory: Callable[[], tuple[Timed, float]]

    def __call__(self) -> Timed:
        return self.time()


def assert_close(ours: Any, theirs: Any) -> None:
    """Tensors, arrays, numbers or lists of them agree to a thousandth of their size."""
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
        return
    ours, theirs = (torch.as_tensor(value).detach().cpu().double() for value in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * float(theirs.abs().max()))


@dataclass
class Contest:
    """`agree(our result, a peer's result)` raises if the two sides did not do the same job."""

    ours: Side
    peers: Mapping[str, Side]
    agree: Callable[[Any, Any], None] = assert_close


@dataclass
class Case:
    """`target` is the least ratio of the fastest peer's time to calkit's; `extra_seconds` is the other kind
    of target, the most by which calkit may be slower. A huge case takes minutes and gigabytes."""

    what: str
    data: str
    build: Callable[[], Contest]
    target: float | None = None
    size: Size = "small"
    threads: int = 2
    extra_seconds: float | None = None
    device: Literal["cpu", "cuda"] = "cpu"  # whose memory is measured
    only_dgl: bool = False  # whether it has no other peer


@dataclass
class Result:
    """Median seconds, and the most memory taken beyond the inputs, for "calkit" and each peer."""

    what: str
    data: str
    threads: int
    target: float | None
    extra_seconds: float | None
    seconds: dict[str, float] = field(default_factory=dict)
    megabytes: dict[str, float] = field(default_factory=dict)

    @property
    def peer(self) -> str:
        return min(self.seconds.keys() - {"calkit"}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.peer] / self.seconds["calkit"]

    @property
    def met(self) -> bool:
        if self.extra_seconds is not None:
            return self.seconds["calkit"] - self.seconds[self.peer] <= self.extra_seconds
        return self.target is None or self.ratio >= self.target


def measure(case: Case, budget: float = 1.0) -> Result:
    """After a first round that warms up and is checked, the sides take turns for about `budget` seconds.

    A first round that took ten times the budget is not repeated.
    """
    result = Result(case.what, case.data, case.threads, case.target, case.extra_seconds)
    torch.set_num_threads(case.threads)
    with threadpool_limits(case.threads):
        contest = case.build()
        sides = {"calkit": contest.ours, **contest.peers}
        started, first = time.perf_counter(), {}
        for name, side in sides.items():
            first[name], result.megabytes[name] = with_peak_memory(side, case.device)
            if name != "calkit":
                contest.agree(first["calkit"].result, first[name].result)
                first[name].result = None
        first["calkit"].result = None
        times: dict[str, list[float]] = {name: [] for name in sides}
        if time.perf_counter() - started < 10 * budget:
            _take_turns(sides, times, budget)
    result.seconds = {name: statistics.median(times[name] or [first[name].seconds]) for name in sides}
    return result


def _take_turns(sides: Mapping[str, Side], times: dict[str, list[float]], budget: float) -> None:
    turn = _warmed_up if any(isinstance(side, Elsewhere) for side in sides.values()) else timed
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < budget or (
        len(times["calkit"]) < 3 and elapsed < 3 * budget
    ):
        for name, side in sides.items():
            times[name].append(turn(side).seconds)


def _warmed_up(side: Side) -> Timed:
    """A short turn is repeated until this process's threads are awake, and the other's asleep."""
    started = time.perf_counter()
    result = timed(side)
    while time.perf_counter() - started < _WARM_UP:
        result = timed(side)
    return result


def timed(side: Side) -> Timed:
    started = now()
    result = side()
    return result if isinstance(result, Timed) else Timed(now() - started, result)


def now() -> float:
    """The time, once a GPU that is in use has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def with_peak_memory(side: Side, device: str) -> tuple[Timed, float]:
    """Needs Linux, where a process can reset its own high-water mark."""
    if isinstance(side, Elsewhere):
        return side.time_with_memory()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return timed(side), (torch.cuda.max_memory_allocated() - held) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes("VmRSS")
    return timed(side), resident_megabytes("VmHWM") - before


def resident_megabytes(key: Literal["VmRSS", "VmHWM"]) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
