"""Checks on the ops' arguments, shared by both back ends."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.ops.csr import Csr


def expect(
    value: Any, name: str, *shape: int | None, like: Tensor | None = None, dtype: torch.dtype | None = None
) -> None:
    """Require a dense tensor of `shape` (None is any size), with the device and the dtype of `like`."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise InputError(f"{name} must be a dense torch.Tensor, not {type(value).__name__}.")
    sizes = value.shape
    if not _fits(sizes, shape):
        needed = ", ".join("any" if n is None else str(n) for n in shape)
        raise InputError(f"{name} has the shape {list(sizes)}, but [{needed}] is needed.")
    if like is None:
        if not value.is_floating_point():
            raise InputError(f"{name} must hold floating-point numbers, but it is {value.dtype}.")
    elif value.dtype != (dtype or like.dtype) or value.device != like.device:
        needed = f"{dtype or like.dtype} on {like.device}"
        raise InputError(f"{name} is {value.dtype} on {value.device}, but {needed} is needed.")


@lru_cache(maxsize=256)
def _fits(sizes: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    return len(sizes) == len(shape) and all(n in (None, size) for n, size in zip(shape, sizes, strict=True))


def expect_sparse(value: Any, name: str, like: Tensor) -> None:
    if not isinstance(value, Csr):
        raise InputError(
            f"{name} must be a calkit.Csr, such as graph.normalized, not {type(value).__name__}."
        )
    if value.device != like.device:
        raise InputError(f"{name} is on {value.device}, but the dense operand is on {like.device}.")
