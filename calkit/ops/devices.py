"""Chooses the device of a command. `auto` takes a GPU only where the kernels have just proved right."""

import warnings
from functools import cache

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.ops.aggregation import gated_aggregate
from calkit.ops.attention import edge_softmax
from calkit.ops.backend import extension, use_backend
from calkit.ops.csr import Csr
from calkit.ops.products import propagate
from calkit.utils.torch_state import plain_torch

_CPU = torch.device("cpu")
_NODES, _EXPERTS, _WIDTH = 600, 2, 8  # the longest rows are split between warps, as a hub's are
_ROUNDING = 1e-3  # of a result's largest entry


def resolve_device(name: str) -> torch.device:
    """The device called `name`."""
    if name == "auto":
        return _safe_device()
    kind, _, index = name.partition(":")
    if name == "cpu":
        return _CPU
    if kind != "cuda" or (":" in name and not index.isdecimal()):
        raise InputError(f"There is no device {name!r}: use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(
            f"The device {name} was asked for, but torch finds {found} GPUs. See `calkit doctor`."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _safe_device() -> torch.device:
    if not torch.cuda.is_available():
        return _CPU
    gpu = torch.device("cuda", torch.cuda.current_device())
    if reason := kernel_fault(gpu):
        warnings.warn(f"This runs on the CPU, since {reason}. See `calkit doctor`.", stacklevel=3)
        return _CPU
    return gpu


@cache
def kernel_fault(device: torch.device) -> str:
    """Why the kernels should not be used on `device`; empty if they match plain torch on the CPU."""
    if obstacle := extension.obstacle(device.type, device.index):
        return obstacle
    with use_backend("portable"):
        expected = _sample_results(_CPU)
    try:
        with use_backend("native"):
            found = _sample_results(device)
    except RuntimeError as error:  # as when this torch has no code for an old GPU
        return f"a trial on {device} failed ({str(error).strip().splitlines()[0]})"
    if all((a - b).abs().max() <= _ROUNDING * b.abs().max() for a, b in zip(found, expected, strict=True)):
        return ""
    return f"calkit's kernels gave wrong results in a trial on {device}"


def _sample_results(device: torch.device) -> list[Tensor]:
    """The values and gradients of the three main ops, on a graph whose node i has i neighbours."""
    with plain_torch(device):
        generator = torch.Generator().manual_seed(0)

        def drawn(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device).requires_grad_()

        offsets = torch.arange(-1, _NODES).clamp(min=0).cumsum(0)
        matrix = Csr(offsets, torch.tril_indices(_NODES, _NODES, -1)[1], _NODES).to(device)
        states, scores, gates = drawn(_NODES, _EXPERTS * _WIDTH), drawn(_NODES, _EXPERTS), drawn(_NODES, 1)
        weight, bias = drawn(_EXPERTS, _WIDTH, _WIDTH), drawn(_EXPERTS, _WIDTH)
        experts = (torch.arange(_NODES, device=device) % _EXPERTS)[:, None]
        results = []
        for value in (
            propagate(matrix, states),
            edge_softmax(matrix, scores, scores, states),
            gated_aggregate(matrix, states, weight, bias, experts, gates, relu=True),
        ):
            results += [value, *torch.autograd.grad((value * drawn(*value.shape)).sum(), states)]
        return [result.detach().cpu() for result in results]
