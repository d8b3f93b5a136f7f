"""From a saved file to a fitted calibrator, or to a rule and its calibrator."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.file_format import WEIGHTS, Manifest, read_file
from calkit.calibration.state import Fitted
from calkit.errors import InputError, PluginError
from calkit.nn.context import Shapes
from calkit.registry import Registry
from calkit.task import Task
from calkit.utils.torch_state import seeded

# A module may make scratch tensors while it is built: so many times its weights, and so many numbers more.
_SCRATCH_FACTOR, _SCRATCH_NUMBERS = 16, 10**7
_TENSOR_OVERHEAD = 100  # in numbers, so that countless empty tensors are stopped too


def load_calibrator(path: str | os.PathLike[str], registry: Registry) -> Any:
    """A `Calibrator` or, if the file holds one, a `Rule`."""
    return load_file(path, registry)[0]


def load_file(path: str | os.PathLike[str], registry: Registry) -> tuple[Any, Manifest, dict[str, Tensor]]:
    """The same, with all that the file holds."""
    try:
        manifest, tensors = read_file(Path(path))
        model = restore_calibrator(manifest, tensors, registry)
        if (saved := manifest.rule) is None:
            return model, manifest, tensors
        rule = registry.recreate("rule", saved.name, saved.options, saved.arguments)
        return rule.restore(model, saved, tensors), manifest, tensors
    except InputError as error:
        kind = PluginError if isinstance(error, PluginError) else InputError
        raise kind(f"Cannot load {path}. {error}") from error


def restore_calibrator(manifest: Manifest, tensors: dict[str, Tensor], registry: Registry) -> Calibrator:
    model = registry.recreate("calibrator", manifest.calibrator, manifest.options, manifest.arguments)
    shapes = Shapes(**msgspec.structs.asdict(manifest.shapes))
    task = Task.of(manifest.multilabel, "pair" if shapes.pairs else "node")
    sizes = task.part_sizes(shapes.classes)
    if manifest.class_shares is not None and list(map(len, manifest.class_shares)) != sizes:
        raise InputError("Its manifest is damaged: the class shares do not fit its classes.")
    weights = {name.removeprefix(WEIGHTS): t for name, t in tensors.items() if name.startswith(WEIGHTS)}
    try:
        with seeded(0, torch.device("cpu"), private=True), _NoLargerThan(weights):
            modules = [model.build(dataclasses.replace(shapes, classes=size)).eval() for size in sizes]
        state = Fitted(
            model.name,
            task,
            modules,
            shapes,
            set(manifest.reads),
            manifest.class_shares,
            manifest.epochs,
        )
        state.module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"Its weights do not fit {model.name}; has the plugin changed? {cause}") from error
    state.fingerprint, state.feature_fingerprint = manifest.fingerprint, manifest.feature_fingerprint
    state.edge_weights = manifest.edge_weights
    state.graph_size = manifest.graph_size
    state.train, state.known = tensors.get("train"), tensors.get("known")
    model.state, model.metadata = state, manifest.metadata
    return model


class _NoLargerThan(TorchFunctionMode):
    """Stops a module from being built far larger than the weights that it is to hold."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.left = _SCRATCH_FACTOR * sum(tensor.numel() for tensor in weights.values()) + _SCRATCH_NUMBERS

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn):
            sizes = args[0] if args and not isinstance(args[0], int) else args
            self.left -= torch.Size(sizes).numel() + _TENSOR_OVERHEAD
            if self.left < 0:
                raise RuntimeError("The manifest describes a larger model than the file holds.")
        return function(*args, **(kwargs or {}))
