"""Where jobs run: in this process, or in several through joblib."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path

import torch

from calkit.experiment.executor import Executor, Job, Outcome, Workers


def open_workers(executor: Executor, jobs: int, scheduler: str | None) -> AbstractContextManager[Workers]:
    if scheduler is None:
        return nullcontext(partial(map, executor.perform)) if jobs == 1 else _processes(executor, jobs)
    from calkit.experiment.dask import open_cluster

    return open_cluster(executor, scheduler)


@contextmanager
def _processes(executor: Executor, count: int) -> Iterator[Workers]:
    from joblib import Parallel, delayed

    # The processes map one private copy of the data, in place of getting their own with every job.
    with tempfile.TemporaryDirectory(prefix="calkit-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "executor.pt")
        torch.save(executor, path)

        def perform(jobs: Iterable[Job]) -> Iterator[Outcome]:
            parallel = Parallel(count, backend="loky", return_as="generator_unordered", batch_size=1)
            return parallel(delayed(_perform)(path, job) for job in jobs)

        yield perform


def _perform(path: Path, job: Job) -> Outcome:
    return _mapped_executor(path).perform(job)


@lru_cache(maxsize=1)
def _mapped_executor(path: Path) -> Executor:
    return torch.load(path, mmap=True, weights_only=False)
