"""Output buffers for the kernels, recycled from epoch to epoch so that their pages stay mapped."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from calkit import spill

# The C allocator recycles smaller blocks by itself.
_LEAST_FLOATS = 1 << 16
_HUGE_PAGE_FLOATS = 1 << 20  # the size from which NumPy asks for them
_LINE_FLOATS = 16
_pool: ContextVar[defaultdict[int, list[np.ndarray]] | None] = ContextVar("pool", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    """Within the block, a large buffer that is no longer referred to serves the next request of its size."""
    token = _pool.set(defaultdict(list))
    try:
        yield
    finally:
        for free in (_pool.get() or {}).values():
            free.clear()
        _pool.reset(token)


def empty(like: Tensor, *shape: int) -> Tensor:
    """An unfilled float32 tensor on the device of `like`, which is float32 too."""
    size, pool = math.prod(shape), _pool.get()
    if size < (_HUGE_PAGE_FLOATS if pool is None else _LEAST_FLOATS) or not like.is_cpu or spill.current():
        return like.new_empty(shape)
    # NumPy asks for huge pages, which makes random gathers from a large buffer faster.
    block = pool[size].pop() if pool and pool[size] else np.empty(size + _LINE_FLOATS, np.float32)
    start = -(block.ctypes.data // 4) % _LINE_FLOATS
    view = block[start : start + size].reshape(shape)
    if pool is not None:
        weakref.finalize(view, pool[size].append, block)
    return torch.from_numpy(view)


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()
