"""Chooses between the compiled kernels (native) and their plain-torch twins (portable)."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from calkit.errors import InputError, suggest
from calkit.ops.replay import each_pass

BACKENDS = ("auto", "native", "portable")
_chosen: ContextVar[str | None] = ContextVar("backend", default=None)


class Extension:
    """The compiled module, or the reason why it did not load."""

    def __init__(self) -> None:
        self.module: Any = None
        self.failure = self.instruction_set = ""
        self._probed: dict[int, str] = {}
        try:
            self.module = importlib.import_module("calkit._native")
        except (ImportError, OSError) as error:
            self.failure = str(error)
        else:
            supported = self.module.instruction_sets()
            self.use(next(name for name in ("avx512", "avx2", "generic") if name in supported))

    def use(self, instruction_set: str) -> None:
        self.module.use_instruction_set(instruction_set)
        self.instruction_set = instruction_set

    def run(self, kernel: str, *arguments: Any) -> None:
        each_pass(getattr(self.module, kernel), *arguments)

    def obstacle(self, device_type: str, index: int | None = None) -> str:
        """Why the kernels cannot run on that device, by default the current one; empty if they can."""
        if self.module is None:
            return f"calkit's native extension did not load ({self.failure})"
        if device_type == "cuda" and self.module.cuda_built:
            return self._cuda_obstacle(index)
        return "" if device_type == "cpu" else f"calkit was built without kernels for {device_type}"

    def _cuda_obstacle(self, index: int | None) -> str:
        if index is None and not torch.cuda.is_available():
            return "torch finds no GPU"
        index = torch.cuda.current_device() if index is None else index
        if index not in self._probed:
            self._probed[index] = self.module.cuda_obstacle(index)
        return self._probed[index] and f"calkit's CUDA kernels do not load ({self._probed[index]})"


extension = Extension()


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise InputError(
            f"There is no back end {name!r}: use {', '.join(BACKENDS)}.{suggest(name, BACKENDS)}"
        )
    return name


def _requested() -> str:
    return _chosen.get() or _checked(os.environ.get("CALKIT_BACKEND") or "auto")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block on `native` or `portable`. `auto` keeps the choice already made, or CALKIT_BACKEND's."""
    token = _chosen.set(_requested() if _checked(name) == "auto" else str(name))
    try:
        if _chosen.get() == "native":
            _is_native("cpu")
        yield
    finally:
        _chosen.reset(token)


@cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"{obstacle}, so the slower portable back end runs. See `calkit doctor`.", stacklevel=2)


def _is_native(device_type: str, index: int | None = None) -> bool:
    requested = _requested()
    if requested == "portable":
        return False
    obstacle = extension.obstacle(device_type, index)
    if obstacle and requested == "native":
        raise InputError(f"The native back end was asked for, but {obstacle}. See `calkit doctor`.")
    if obstacle:
        _warn_once(obstacle)
    return not obstacle


def runs_natively(tensor: Tensor) -> bool:
    """Whether an op on `tensor` goes to a kernel. The kernels compute in float32 alone."""
    if tensor.dtype == torch.float32:
        return _is_native("cpu") if tensor.is_cpu else _is_native(tensor.device.type, tensor.device.index)
    if _requested() == "native":
        raise InputError(f"The native back end computes in float32, but a tensor is {tensor.dtype}.")
    return False


def backend_name(device: torch.device | str = "cpu") -> str:
    """What runs on `device`: `portable`, or `native-` and the instruction set."""
    kind = (device := torch.device(device)).type
    if not _is_native(kind, device.index):
        return "portable"
    return f"native-{extension.instruction_set if kind == 'cpu' else kind}"


def launch(tensor: Tensor) -> tuple[int, int, int]:
    """Where a kernel is to run: the CUDA device (-1 for the CPU), its stream, and the CPU threads."""
    if tensor.is_cpu:
        return -1, 0, torch.get_num_threads()
    return tensor.get_device(), torch.cuda.current_stream(tensor.device).cuda_stream, 1
