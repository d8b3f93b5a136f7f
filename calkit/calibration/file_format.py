"""A fitted calibrator as one safetensors file with a JSON manifest. docs/format.md describes it."""

import dataclasses
import importlib.metadata
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import safetensors.torch
import torch
import xxhash
from torch import Tensor
from torch.nn import ModuleList
from torch.overrides import TorchFunctionMode

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.state import Fitted
from calkit.errors import InputError, PluginError
from calkit.nn.context import Shapes
from calkit.registry import Registry, factory_arguments
from calkit.utils import checks
from calkit.utils.files import atomic_path
from calkit.utils.torch_state import seeded

FORMAT = 1
_WEIGHTS = "module."


class _Version(msgspec.Struct):
    format: int


class _Sizes(msgspec.Struct):
    classes: Annotated[int, msgspec.Meta(ge=1, le=checks.MAX_CLASSES)]
    features: Annotated[int, msgspec.Meta(ge=0, le=checks.MAX_NODES)]
    max_degree: Annotated[int, msgspec.Meta(ge=0, le=2 * checks.MAX_NODES)]


class Manifest(_Version):
    calibrator: str
    options: dict[str, Any]
    shapes: _Sizes
    multilabel: bool
    reads: list[Literal["graph", "train", "known"]]
    epochs: Annotated[int, msgspec.Meta(ge=0)]
    fingerprint: str | None
    checksum: str
    versions: dict[str, str]
    metadata: dict[str, Any]
    # Earlier files lack what follows.
    arguments: dict[str, Any] | None = None
    feature_fingerprint: str | None = None


def save_calibrator(model: Calibrator, path: str | os.PathLike[str], embed_labels: bool) -> None:
    state = model.fitted
    nodes = {"train": state.train, "known": state.known if embed_labels else None}
    tensors = state.module.state_dict(prefix=_WEIGHTS) | {
        name: t for name, t in nodes.items() if t is not None
    }
    tensors = {
        name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    manifest = Manifest(
        format=FORMAT,
        calibrator=model.name,
        options=model.options,
        shapes=_Sizes(state.shapes.classes, state.shapes.features, state.shapes.max_degree),
        multilabel=state.multilabel,
        reads=sorted(state.reads),  # type: ignore[arg-type]
        epochs=state.epochs,
        fingerprint=state.fingerprint,
        checksum=_checksum(tensors),
        versions={"calkit": importlib.metadata.version("calkit"), "torch": str(torch.__version__)},
        metadata=model.metadata,
        arguments=factory_arguments(model),
        feature_fingerprint=state.feature_fingerprint,
    )
    try:
        text = msgspec.json.encode(manifest).decode()
    except TypeError as error:
        raise InputError(f"The options and metadata of {model.name} must be JSON data: {error}.") from error
    with atomic_path(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {"calkit": text}))


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_calibrator(path: str | os.PathLike[str], registry: Registry) -> Calibrator:
    try:
        manifest, tensors = _read(Path(path))
        model = registry.recreate(manifest.calibrator, manifest.options, manifest.arguments)
        model.state, model.metadata = _restored(model, manifest, tensors), manifest.metadata
    except InputError as error:
        kind = PluginError if isinstance(error, PluginError) else InputError
        raise kind(f"Cannot load {path}. {error}") from error
    return model


def _read(path: Path) -> tuple[Manifest, dict[str, Tensor]]:
    if not (os.access(path, os.R_OK) and path.is_file()):
        raise InputError("There is no such file, or it may not be read.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("calkit")
            if text is None:
                raise InputError("It is a safetensors file, but not a saved calibrator.")
            version = msgspec.json.decode(text, type=_Version).format
            if version != FORMAT:
                raise InputError(
                    f"It has format version {version}, and this calkit reads {FORMAT}. Upgrade calkit."
                )
            manifest = msgspec.json.decode(text, type=Manifest)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"Its manifest is damaged: {error}.") from error
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"It is truncated, damaged or not a saved calibrator: {error}.") from error
    if _checksum(tensors) != manifest.checksum:
        raise InputError("Its weights are damaged: they do not match their checksum.")
    return manifest, tensors


def _restored(model: Calibrator, manifest: Manifest, tensors: dict[str, Tensor]) -> Fitted:
    shapes = Shapes(**msgspec.structs.asdict(manifest.shapes))
    weights = {name.removeprefix(_WEIGHTS): t for name, t in tensors.items() if name.startswith(_WEIGHTS)}
    try:
        with seeded(0, torch.device("cpu")), _NoLargerThan(weights):
            if manifest.multilabel:
                module = ModuleList(
                    model.build(dataclasses.replace(shapes, classes=2)) for _ in range(shapes.classes)
                )
            else:
                module = model.build(shapes)  # type: ignore[assignment]
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"Its weights do not fit {model.name}; has the plugin changed? {cause}") from error
    return Fitted(
        module.eval(),
        shapes,
        manifest.multilabel,
        set(manifest.reads),
        manifest.epochs,
        fingerprint=manifest.fingerprint,
        train=tensors.get("train"),
        known=tensors.get("known"),
        feature_fingerprint=manifest.feature_fingerprint,
    )


class _NoLargerThan(TorchFunctionMode):
    """Stops a module from being built far larger than the weights that it is to hold."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.left = 16 * sum(tensor.numel() for tensor in weights.values()) + 10**7

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn):
            sizes = args[0] if args and not isinstance(args[0], int) else args
            self.left -= torch.Size(sizes).numel() + 100
            if self.left < 0:
                raise RuntimeError("The manifest describes a larger model than the file holds.")
        return function(*args, **(kwargs or {}))
