"""The blocks of a job that spills, on a Dask cluster whose workers see its folder.

Workers only read: a block's result comes back, and the job writes it. So Dask may repeat any task when it
loses a worker, and no two machines ever write to one page of a file.
"""

import io
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit import spill
from calkit.experiment.dask import WORKER_TIMEOUT, connected, distributed
from calkit.experiment.digest import code_digest
from calkit.ops.backend import backend_name, use_backend
from calkit.spill.folder import Folder, Interrupted, Mapping

import cloudpickle  # isort: skip  # it comes with Dask, whose absence the import above explains

__all__ = ["BlockCluster", "connected"]

_SENT_BYTES = 1 << 20  # a larger tensor goes by a file, and not with each task
_ENOUGH_TASKS, _MOST_BLOCKS = 64, 32  # with more blocks than tasks, a task has several
_TASKS_PER_THREAD = 2  # under way at once, which bounds the results that wait on the workers
_POLL_SECONDS = 1


class BlockCluster:
    """A `spill.Job`'s cluster."""

    def __init__(self, client: Any, folder: Folder) -> None:
        self.client, self.folder = client, folder

    def __call__(self, function: Callable[[Any], Any], blocks: Sequence[Any]) -> Iterator[Any]:
        size = min(-(-len(blocks) // _ENOUGH_TASKS), _MOST_BLOCKS)
        shipment = _Shipment(self.folder)
        work = (
            code_digest(),
            backend_name().partition("-")[0],
            self.folder.scratch,
            shipment.packed(function),
        )
        tasks = (
            self.client.submit(_perform, *work, shipment.packed(group), pure=False)
            for group in batched(blocks, size)
        )
        waiting = deque(islice(tasks, _TASKS_PER_THREAD * max(sum(self.client.nthreads().values()), 1)))
        while waiting:
            results = self._result(waiting.popleft())
            waiting.extend(islice(tasks, 1))
            yield from results

    def _result(self, future: Any) -> list[Any]:
        try:
            while True:
                try:
                    return pickle.loads(future.result(timeout=_POLL_SECONDS))
                except TimeoutError:
                    self.client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except (distributed.KilledWorker, CancelledError, OSError) as error:
            raise Interrupted(
                f"The Dask cluster failed: {error}. The same command resumes the job."
            ) from error


class _Shipment:
    """Pickles a large tensor as the place of its bytes in a file."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.flushed = folder, set[int]()
        self.copies: dict[tuple[int, int], tuple[Tensor, np.ndarray]] = {}

    def packed(self, value: Any) -> bytes:
        pickler = cloudpickle.Pickler(sink := io.BytesIO())
        pickler.persistent_id = self._place
        with spill.running(None):
            pickler.dump(value)
        return sink.getvalue()

    def _place(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, Tensor) or not value.numel():
            return None
        address, storage = value.data_ptr(), value.untyped_storage()
        if self.folder.start_of(address) is None:
            if storage.nbytes() < _SENT_BYTES:
                return None
            address += self._copy_of(value).ctypes.data - storage.data_ptr()
        start = self.folder.start_of(address)
        assert start is not None
        mapping = self.folder.mappings[start]
        if start not in self.flushed:
            self.flushed.add(start)
            mapping.memory.flush()  # other machines see only what has reached the file
        return mapping.path, address - start, value.dtype, value.shape, value.stride()

    def _copy_of(self, tensor: Tensor) -> np.ndarray:
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), storage.nbytes())) not in self.copies:
            copy = self.folder.allocate(storage.nbytes())
            copy[:] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self.copies[key] = tensor, copy
        return self.copies[key][1]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: Any) -> Tensor:
        path, offset, dtype, shape, strides = place
        memory = Mapping.of(path).memory
        count = (len(memory) - offset) // dtype.itemsize
        return torch.frombuffer(memory, dtype=dtype, offset=offset, count=count).as_strided(shape, strides)


def _perform(code: str, backend: str, folder: Path, function: bytes, blocks: bytes) -> bytes:
    if code != code_digest():
        raise Interrupted("A Dask worker does not have the same version of calkit.")
    if not os.access(folder, os.R_OK):
        raise Interrupted(f"A Dask worker cannot read {folder}. Use shared storage, and one user.")
    call, group = (_Unpickler(io.BytesIO(each)).load() for each in (function, blocks))
    with use_backend(backend), torch.no_grad():
        # A view would take the whole of its table along.
        return pickle.dumps([_own_copy(call(block)) for block in group])


def _own_copy(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_own_copy, result))
    return result.clone() if isinstance(result, Tensor) else result
