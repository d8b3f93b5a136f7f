"""Jobs on a Dask cluster, whose workers need calkit but none of the user's files."""

import itertools
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from calkit.errors import InputError
from calkit.experiment.digest import code_digest
from calkit.experiment.executor import Executor, Job, Outcome, Workers
from calkit.registry.plugin_errors import describe_error

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask: pip install distributed") from error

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
    with _ONE_AT_A_TIME:
        return shipment.executor.perform(job)


@contextmanager
def open_cluster(executor: Executor, address: str) -> Iterator[Workers]:
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        try:
            (shipment,) = client.scatter([Shipment.of(executor)], broadcast=True, hash=False)
        except TimeoutError as error:
            raise InputError(f"The Dask scheduler at {address} has no workers.") from error
        yield partial(_outcomes, client, shipment)


def _outcomes(client: Any, shipment: Any, jobs: Iterable[Job]) -> Iterator[Outcome]:
    waiting, running, keys = iter(jobs), distributed.as_completed(loop=client.loop), {}
    ahead = 2 * len(client.nthreads())
    while True:
        for job in itertools.islice(waiting, ahead - running.count()):
            future = client.submit(_perform, shipment, job, pure=False)
            keys[future.key] = job.key
            running.add(future)
        if (future := next(running, None)) is None:
            return
        try:
            yield future.result()
        except distributed.KilledWorker as error:
            yield Outcome(keys[future.key], error=describe_error(error))
