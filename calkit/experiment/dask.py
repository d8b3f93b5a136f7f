"""Jobs on a Dask cluster, whose workers need calkit but none of the user's files."""

import itertools
import queue
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from calkit.errors import InputError
from calkit.experiment.digest import code_digest
from calkit.experiment.executor import WORKER_DIED, Executor, Job, Outcome, Workers
from calkit.utils.memory import sharing_memory

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask: pip install distributed") from error

WORKER_TIMEOUT = 30  # seconds to wait for a worker to start, or to be restarted
_POLL_SECONDS = 0.5  # between looks for new workers
_NO_WORKERS = "The Dask cluster has no workers left."

# The random state, the warning filters and the clock are shared by a Dask worker's threads.
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class Shipment:
    """An executor, the source of its local plugins, and the code that it expects to find."""

    packed: Executor
    sources: dict[str, bytes]
    code: str
    digests: dict[str, str]

    @classmethod
    def of(cls, executor: Executor) -> "Shipment":
        registry = executor.registry
        plugins = [name for name in executor.config.plugins if name.startswith("no:")] + registry.own_modules
        packed = Executor(msgspec.structs.replace(executor.config, plugins=plugins), executor.source)
        digests = {name: value for name, value in registry.digests.items() if name not in registry.registered}
        return cls(packed, registry.local_sources, code_digest(), digests)

    @cached_property
    def executor(self) -> Executor:
        _install(self.sources, Path(tempfile.mkdtemp(dir=distributed.get_worker().local_directory)))
        if code_digest() != self.code or not self.digests.items() <= self.packed.registry.digests.items():
            raise InputError(
                "A Dask worker does not have the same version of calkit and its installed plugins."
            )
        return self.packed


def _install(sources: dict[str, bytes], folder: Path) -> None:
    """Makes the files importable, in place of those that an earlier run sent."""
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    tops = {Path(name).parts[0].removesuffix(".py") for name in sources}
    for module in [name for name in list(sys.modules) if name.partition(".")[0] in tops]:
        del sys.modules[module]
    sys.path.insert(0, str(folder))


def _perform(shipment: Shipment, job: Job) -> Outcome:
    # The workers of one machine have their folders side by side.
    with _ONE_AT_A_TIME, sharing_memory(Path(distributed.get_worker().local_directory).parent):
        return shipment.executor.perform(job)


def connected(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {error}") from error


@contextmanager
def open_cluster(executor: Executor, address: str) -> Iterator[Workers]:
    with connected(address) as client:
        cluster = _Cluster(client, Shipment.of(executor))
        if not cluster.wait_for_a_worker():
            raise InputError(f"The Dask scheduler at {address} has no workers.")
        yield cluster.outcomes


@dataclass
class _Cluster:
    """Each worker gets one job at a time, and its own copy of the data.

    Both are lost if it dies, so Dask cancels that job. It would otherwise retry it on the other workers,
    and a job that kills its worker would take their jobs with it.
    """

    client: Any
    shipment: Shipment
    copies: dict[str, Any] = field(default_factory=dict)
    deserted: bool = False

    def wait_for_a_worker(self) -> bool:
        try:
            self.client.wait_for_workers(1, timeout=0.1 if self.deserted else WORKER_TIMEOUT)
            self.deserted = False
        except TimeoutError:
            self.deserted = True
        return not self.deserted

    def outcomes(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        waiting = iter(jobs)
        running: dict[Any, tuple[str, str]] = {}  # each future's worker, and its job's key
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        job = next(waiting, None)
        while job or running:
            for worker in self._workers() - {worker for worker, _ in running.values()} if job else ():
                if job and (future := self._submit(job, worker)) is not None:
                    running[future] = worker, job.key
                    future.add_done_callback(finished.put)
                    job = next(waiting, None)
            if job and not running and not self.wait_for_a_worker():
                yield from (Outcome(left.key, error=_NO_WORKERS) for left in itertools.chain([job], waiting))
                return
            with suppress(queue.Empty):
                future = finished.get(timeout=_POLL_SECONDS)
                yield _outcome(future, running.pop(future)[1])

    def _workers(self) -> set[str]:
        return set(self.client.nthreads())

    def _submit(self, job: Job, worker: str) -> Any:
        """None if the worker has just gone."""
        if worker not in self.copies or self.copies[worker].status != "finished":
            try:
                (self.copies[worker],) = self.client.scatter([self.shipment], workers=[worker], hash=False)
            except (KeyError, OSError):
                if worker in self._workers():
                    raise
                return None
        # A worker that retires in good order hands its copy on, and the job may follow it.
        place = {"workers": [worker], "allow_other_workers": True}
        return self.client.submit(_perform, self.copies[worker], job, pure=False, **place)


def _outcome(future: Any, key: str) -> Outcome:
    try:
        return future.result()
    except (distributed.KilledWorker, CancelledError):
        return Outcome(key, error=WORKER_DIED)
