"""Chooses between the compiled kernels (native) and their plain-torch twins (portable)."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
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

    def obstacle(self, device_type: str) -> str:
        """Why the kernels cannot run on such a device; empty if they can."""
        if self.module is None:
            return f"calkit's native extension did not load ({self.failure})"
        if device_type == "cuda" and self.module.cuda_built:
            return self._cuda_obstacle
        return "" if device_type == "cpu" else f"calkit was built without kernels for {device_type}"

    @cached_property
    def _cuda_obstacle(self) -> str:
        if not torch.cuda.is_available():
            return "torch finds no GPU"
        reason = self.module.cuda_obstacle(torch.cuda.current_device())
        return reason and f"calkit's CUDA kernels do not load ({reason})"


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


def _is_native(device_type: str) -> bool:
    requested = _requested()
    if requested == "portable":
        return False
    obstacle = extension.obstacle(device_type)
    if obstacle and requested == "native":
        raise InputError(f"The native back end was asked for, but {obstacle}. See `calkit doctor`.")
    if obstacle:
        _warn_once(obstacle)
    return not obstacle


def runs_natively(tensor: Tensor) -> bool:
    """Whether an op on `tensor` goes to a kernel. The kernels compute in float32 alone."""
    if tensor.dtype == torch.float32:
        return _is_native("cpu" if tensor.is_cpu else tensor.device.type)
    if _requested() == "native":
        raise InputError(f"The native back end computes in float32, but a tensor is {tensor.dtype}.")
    return False


def backend_name(device: torch.device | str = "cpu") -> str:
    """What runs on `device`: `portable`, or `native-` and the instruction set."""
    kind = torch.device(device).type
    if not _is_native(kind):
        return "portable"
    return f"native-{extension.instruction_set if kind == 'cpu' else kind}"


def launch(tensor: Tensor) -> tuple[int, int, int]:
    """Where a kernel is to run: the CUDA device (-1 for the CPU), its stream, and the CPU threads."""
    if tensor.is_cpu:
        return -1, 0, torch.get_num_threads()
    return tensor.get_device(), torch.cuda.current_stream(tensor.device).cuda_stream, 1


def resolve_device(name: str) -> torch.device:
    """The device called `name`; `auto` is the GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (":" in name and not index.isdecimal()):
        raise InputError(f"There is no device {name!r}: use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise InputError(
            f"The device {name} was asked for, but torch finds {found} GPUs. See `calkit doctor`."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
