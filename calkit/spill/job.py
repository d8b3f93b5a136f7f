"""The job that is spilling, and the two things that a method tells it: its blocks, and its steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from calkit.spill.folder import Folder, Mapping
from calkit.spill.tensors import LargeInFiles

_SHARES = 256  # an array goes to a file if it would take more than one such share of the memory
_PAGE = 4096

Runner = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Job:
    """It may use `memory` bytes. A `cluster` is `map_blocks` on other machines."""

    folder: Folder
    memory: int
    cluster: Runner | None = None

    @property
    def least(self) -> int:
        """The bytes from which an array lies in a file."""
        return max(self.memory // _SHARES, _PAGE)


_job: ContextVar[Job | None] = ContextVar("job", default=None)


def current() -> Job | None:
    return _job.get()


@contextmanager
def running(job: Job | None) -> Iterator[None]:
    """Within the block, this thread's large arrays lie in the job's folder; with None, in memory."""
    token = _job.set(job)
    try:
        with _disable_current_modes() if job is None else LargeInFiles(job.folder.allocate, job.least):
            yield
    finally:
        _job.reset(token)


def map_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block]
) -> Iterator[Result]:
    """map(function, blocks), on the cluster if the job has one. A call must be small, and only read."""
    job = current()
    if job is None:
        return map(function, blocks)
    if job.cluster is not None and len(blocks) > 1:
        return job.cluster(function, blocks)

    def in_memory(block: Block) -> Result:
        with running(None):
            return function(block)

    return map(in_memory, blocks)


def resumed(name: str, inputs: Sequence[Tensor | None], compute: Callable[[], Tensor]) -> Tensor:
    """compute(). A job that spills keeps it for a rerun, by `name` and `inputs`, so never change it."""
    if (job := current()) is None:
        return compute()
    digest = xxhash.xxh3_128(name.encode())
    for tensor in inputs:
        digest.update(repr(None if tensor is None else (tensor.dtype, tensor.shape)).encode())
        digest.update(b"" if tensor is None else tensor.contiguous().numpy().data)
    return torch.from_numpy(kept_array(job, digest.hexdigest(), lambda: compute().numpy()))


def kept_array(job: Job, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    def write(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, np.ascontiguousarray(compute()))

    header = np.load(path := job.folder.step(name, write), mmap_mode="r")
    return job.folder.bytes_of(Mapping.of(path))[header.offset :].view(header.dtype).reshape(header.shape)
