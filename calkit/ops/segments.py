"""The portable back end's sums and maxima over a sparse matrix's rows, by torch-scatter where installed."""

import importlib
import importlib.util
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor


@cache
def _scatter() -> Any:
    return importlib.import_module("torch_scatter") if importlib.util.find_spec("torch_scatter") else None


def segment_reduce(values: Tensor, offsets: Tensor, reduce: Literal["sum", "max"] = "sum") -> Tensor:
    """Reduces values[offsets[r]:offsets[r + 1]] for each r. The maximum of an empty segment is arbitrary."""
    if _scatter():
        return _scatter().segment_csr(values, offsets, reduce=reduce)
    return torch.segment_reduce(values, reduce, offsets=offsets, unsafe=True)
