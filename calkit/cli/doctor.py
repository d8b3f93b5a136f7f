"""`calkit doctor`: what is installed, what will run, and how to get what is missing."""

import json
import platform
import warnings
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from calkit.cli.options import Json

_PACKAGES = ("calkit", "torch", "numpy", "scipy", "torch-geometric", "pluggy", "torch-scatter")
_REINSTALL = "pip install --force-reinstall --no-deps ."


def doctor(as_json: Json = False) -> None:
    """Show versions, the back end, the GPU and whether PyG works, and how to get what is missing."""
    report = _report()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    versions, advice = report.pop("versions"), report.pop("advice")
    for name, value in (versions | report).items():
        print(f"{name.replace('_', ' '):<17}{_shown(value)}")
    for line in advice:
        print(f"\n{line}")


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (", ".join(value) if isinstance(value, list) else str(value or "")) or "none"


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _report() -> dict[str, Any]:
    import torch

    from calkit.ops.backend import extension
    from calkit.utils.pyg import pyg_fault

    native = extension.module is not None
    return {
        "versions": {"python": platform.python_version()} | {name: _installed(name) for name in _PACKAGES},
        "native": native,
        "cuda_built": native and extension.module.cuda_built,
        "cuda_available": torch.cuda.is_available(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "backend": _default_backend(),
        "instruction_set": extension.instruction_set or None,
        "threads": torch.get_num_threads(),
        "pyg_works": pyg_fault() is None,
        "advice": [line for line in (_kernel_advice(), pyg_fault(), _gpu_advice()) if line],
    }


def _default_backend() -> str:
    """What a command with no --device or --backend runs on."""
    from calkit.errors import InputError
    from calkit.ops.backend import backend_name
    from calkit.ops.devices import resolve_device

    with warnings.catch_warnings(action="ignore"):
        try:
            return backend_name(resolve_device("auto"))
        except InputError as error:
            return f"none: {error}"


def _kernel_advice() -> str:
    import torch

    from calkit.ops.backend import extension
    from calkit.ops.devices import kernel_fault, resolve_device

    if obstacle := extension.obstacle("cpu"):
        return (
            f"{obstacle}, so the slower portable back end runs.\nInstall a C++20 compiler, then run this in "
            f"calkit's source folder; if the build fails, it says why:\n  CALKIT_BUILD_NATIVE=1 {_REINSTALL}"
        )
    if not extension.module.cuda_built:
        return (
            "The CUDA kernels are not built, so the commands leave a GPU unused.\n"
            "Install nvcc, then run this in calkit's source folder; if the build fails, it says why:\n"
            f"  CALKIT_BUILD_CUDA=1 {_REINSTALL}"
        )
    if torch.cuda.is_available() and (obstacle := kernel_fault(resolve_device("cuda"))):
        architecture = "{}{}".format(*torch.cuda.get_device_capability())
        return (
            f"{obstacle}.\nBuild them for this GPU, with an nvcc no newer than the CUDA version "
            f"that nvidia-smi shows:\n  CALKIT_BUILD_CUDA=1 CALKIT_CUDA_ARCHS={architecture} {_REINSTALL}"
        )
    return ""


def _gpu_advice() -> str:
    import torch

    if torch.cuda.is_available():
        return ""
    if torch.version.cuda is None:
        return (
            "This torch has no CUDA. To use an NVIDIA GPU, install a CUDA build of torch (see pytorch.org)."
        )
    return (
        "torch finds no GPU. Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
    )
