"""Whether PyTorch Geometric works with this Python and torch, and what to do if it does not."""

import functools
import platform
import warnings
from importlib.metadata import version

from calkit.errors import InputError

_REMEDY = (
    "PyG 2.8.1 works with Python 3.14 and torch 2.15. In an environment of Python 3.14, run:\n"
    '  pip install --upgrade "torch<2.16" torch-geometric'
)


def hide_pyg_warnings() -> None:
    """torch warns about PyG's use of TorchScript, which a user can do nothing about."""
    warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is ", FutureWarning)


@functools.cache
def pyg_fault(*, layers: bool = True) -> str | None:
    """The fault and its remedy, if PyG does not import or, with `layers`, cannot build and run a layer."""
    import torch

    step = "does not import"
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            from torch_geometric.nn import GCNConv

            if layers:
                step = "imports, but its layers fail"
                GCNConv(1, 1)(torch.ones(2, 1), torch.tensor([[0], [1]]))
    except Exception as error:  # a mismatch of versions can raise anything
        stack = f"Python {platform.python_version()} with torch {version('torch')}"
        return f"PyTorch Geometric (PyG) {step} on {stack} ({type(error).__name__}: {error}).\n{_REMEDY}"
    return None


def require_pyg(job: str) -> None:
    """For a job that uses PyG's data classes or readers, but none of its layers."""
    if fault := pyg_fault(layers=False):
        raise InputError(f"{job} needs PyG. {fault}")
