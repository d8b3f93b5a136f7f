"""One safetensors file with a JSON manifest. docs/format.md describes it."""

import importlib.metadata
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from calkit.errors import InputError
from calkit.utils import checks
from calkit.utils.files import atomic_path

FORMAT = 1
WEIGHTS = "module."  # what the names of the module's tensors begin with
RULE = "rule."  # likewise for a rule's
SCORER = "scorer."  # and for a scorer's


class _Version(msgspec.Struct):
    format: int


class Sizes(msgspec.Struct):
    classes: Annotated[int, msgspec.Meta(ge=1, le=checks.MAX_CLASSES)]
    features: Annotated[int, msgspec.Meta(ge=0, le=checks.MAX_NODES)]
    max_degree: Annotated[int, msgspec.Meta(ge=0, le=2 * checks.MAX_NODES)]
    relations: tuple[tuple[str, str, str], ...] = ()
    pairs: bool = False


class SavedRule(msgspec.Struct):
    name: str
    options: dict[str, Any]
    arguments: dict[str, Any] | None
    summary: str
    certified: bool
    needed: int | None
    fingerprint: str | None
    feature_fingerprint: str | None
    label_check: int
    group_names: list[str]


class SavedScorer(msgspec.Struct):
    """What a scorer knows of its graph, and so asks of new nodes. `features` is 0 if it reads none."""

    nodes: Annotated[int, msgspec.Meta(ge=1, le=checks.MAX_NODES)]
    reads_graph: bool
    typed: bool
    features: Annotated[int, msgspec.Meta(ge=0)] = 0
    sparse: bool = False
    reads_weights: bool = False
    weighted: bool = False
    usual_weight: Annotated[float, msgspec.Meta(gt=0)] = 1.0


class Manifest(_Version):
    calibrator: str
    options: dict[str, Any]
    shapes: Sizes
    multilabel: bool
    reads: list[Literal["graph", "train", "known", "pairs"]]
    epochs: Annotated[int, msgspec.Meta(ge=0)]
    fingerprint: str | None
    checksum: str
    versions: dict[str, str]
    metadata: dict[str, Any]
    # Earlier files lack what follows.
    arguments: dict[str, Any] | None = None
    feature_fingerprint: str | None = None
    class_shares: list[list[Annotated[float, msgspec.Meta(gt=0, le=1)]]] | None = None
    rule: SavedRule | None = None
    edge_weights: bool = False
    graph_size: tuple[int, int] | None = None
    scorer: SavedScorer | None = None


def write_file(path: str | os.PathLike[str], fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    content = encoded(fields, tensors)
    with atomic_path(path) as draft:
        draft.write_bytes(content)


def encoded(fields: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    """`fields` are those of the `Manifest`, but for its format, checksum and versions."""
    tensors = {
        name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    versions = {"calkit": importlib.metadata.version("calkit"), "torch": str(torch.__version__)}
    manifest = Manifest(format=FORMAT, checksum=_checksum(tensors), versions=versions, **fields)
    try:
        text = msgspec.json.encode(manifest).decode()
    except TypeError as error:
        raise InputError(
            f"The options and metadata of {manifest.calibrator} must be JSON data: {error}."
        ) from error
    return safetensors.torch.save(tensors, {"calkit": text})


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_file(path: Path) -> tuple[Manifest, dict[str, Tensor]]:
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
            mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            # A scorer's tables stay mapped, so that all processes that load it share their memory.
            tensors = {name: t if name.startswith(SCORER) else t.clone() for name, t in mapped.items()}
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"Its manifest is damaged: {error}.") from error
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"It is truncated, damaged or not a saved calibrator: {error}.") from error
    if _checksum(tensors) != manifest.checksum:
        raise InputError("Its weights are damaged: they do not match their checksum.")
    return manifest, tensors
