"""Where jobs run: in this process, or in several others."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from calkit.experiment.executor import WORKER_DIED, Executor, Job, Outcome, Workers
from calkit.utils.files import atomic_path
from calkit.utils.memory import sharing_memory

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_IDLE_SECONDS = 300  # a process waits this long for the next dataset, which spares it loading torch again


def open_workers(executor: Executor, jobs: int, scheduler: str | None) -> AbstractContextManager[Workers]:
    if scheduler is None:
        return nullcontext(partial(map, executor.perform)) if jobs == 1 else _open_processes(executor, jobs)
    from calkit.experiment.dask import open_cluster

    return open_cluster(executor, scheduler)


class _Process:
    """A pool of one, because a pool whose process dies fails the jobs of all its other processes too."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool: Any = None

    def submit(self, path: Path, job: Job) -> Future[Outcome]:
        from joblib.externals.loky import ProcessPoolExecutor

        if self.pool is not None:
            with suppress(BrokenExecutor):
                return self.pool.submit(_perform, path, job)
        self.pool = ProcessPoolExecutor(
            max_workers=1,
            timeout=_IDLE_SECONDS,
            env={name: os.environ.get(name, str(self.threads)) for name in _THREAD_VARIABLES},
            initializer=signal.signal,  # Ctrl-C is the parent's to answer
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        return self.pool.submit(_perform, path, job)

    def kill(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(kill_workers=True)
        self.pool = None


@lru_cache(maxsize=1)
def _processes(count: int) -> list[_Process]:
    from joblib import cpu_count

    return [_Process(max(cpu_count() // count, 1)) for _ in range(count)]


@contextmanager
def _open_processes(executor: Executor, count: int) -> Iterator[Workers]:
    # The processes map one private copy of the data, in place of getting their own with every job.
    with tempfile.TemporaryDirectory(prefix="calkit-", ignore_cleanup_errors=True) as folder:
        path, processes = Path(folder, "executor.pt"), _processes(count)
        with atomic_path(path) as draft:
            torch.save(executor, draft)
        try:
            yield partial(_outcomes, processes, path)
        except BaseException:
            for process in processes:
                process.kill()
            raise


def _outcomes(processes: list[_Process], path: Path, jobs: Iterable[Job]) -> Iterator[Outcome]:
    waiting, idle = iter(jobs), processes[::-1]
    running: dict[Future[Outcome], tuple[_Process, str]] = {}
    while True:
        while idle and (job := next(waiting, None)):
            process = idle.pop()
            running[process.submit(path, job)] = process, job.key
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            process, key = running.pop(future)
            idle.append(process)
            died = isinstance(future.exception(), BrokenExecutor)
            yield Outcome(key, error=WORKER_DIED) if died else future.result()


def _perform(path: Path, job: Job) -> Outcome:
    with sharing_memory(path.parent):
        return _mapped_executor(path).perform(job)


@lru_cache(maxsize=1)
def _mapped_executor(path: Path) -> Executor:
    return torch.load(path, mmap=True, weights_only=False)
