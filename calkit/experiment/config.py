"""What an experiment is made of, and its TOML file."""

import itertools
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from calkit.errors import InputError, suggest
from calkit.registry.options import as_written

UNCALIBRATED, NO_SHIFT = "uncalibrated", "none"  # in results, for no calibrator and for no shift
SCORES = ("logits", "probs")
DEFAULT_DATASET = "generated"
MAX_RUNS, MAX_SPECS, MAX_MEMBERS = 10_000, 10_000, 1_000


class Files(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Paths of the user's own data, in any format that `calkit fit` reads. Several scores are compared."""

    edges: str | list[str] | None = None
    types: str | None = None
    pairs: str | None = None
    features: str | None = None
    labels: str | None = None
    logits: str | list[str] | None = None
    probs: str | list[str] | None = None
    train: str | None = None
    calibration: str | None = None
    test: str | None = None
    groups: str | None = None

    def given(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def each(self) -> list[tuple[str, str]]:
        """Every file, after its role."""
        lists = {role: [files] if isinstance(files, str) else files for role, files in self.given().items()}
        return [(role, file) for role, files in lists.items() for file in files]


class Config(msgspec.Struct, kw_only=True):
    """A grid of datasets, classifiers, losses, calibrators and runs. Empty lists stand for the defaults."""

    datasets: list[str] = []
    files: Files = msgspec.field(default_factory=Files)
    classes: list[str] = []
    multilabel: bool = False
    directed: bool = False
    node_type: str | None = None
    split: Literal["random", "published"] = "random"
    links: Literal["none", "random", "hard"] = "none"  # the negatives, if edges are split to predict links
    classifiers: list[str] = []
    epochs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    ensemble: Annotated[int, msgspec.Meta(ge=2, le=MAX_MEMBERS)] | None = None
    losses: list[str] = []
    calibrators: list[str] = []
    grid: dict[str, dict[str, list[Any]]] = {}
    rules: list[str] = []
    experts: list[str] = []
    gate: str | None = None
    shifts: list[str] = []
    plugins: list[str] = []
    runs: Annotated[int, msgspec.Meta(ge=1, le=MAX_RUNS)] | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    protocol: Literal["standard", "paper"] = "standard"
    paper_config: Literal["baseline", "gets"] = "baseline"
    device: str = "auto"
    backend: Literal["auto", "native", "portable"] = "auto"

    def specs(self) -> list[str]:
        """The calibrators that are listed, then every combination of the grid's options."""
        crossed = (spec for name, options in self.grid.items() for spec in _cross(name, options))
        specs = [*self.calibrators, *itertools.islice(crossed, MAX_SPECS + 1)]
        if len(specs) > MAX_SPECS:
            raise InputError(f"The grid has more calibrators than calkit's limit of {MAX_SPECS:,}.")
        return list(dict.fromkeys(specs))


def _cross(name: str, options: dict[str, list[Any]]) -> Iterator[str]:
    if not options or not all(options.values()):
        raise InputError(f"The grid of {name!r} needs at least one option, and at least one value for each.")
    for values in itertools.product(*options.values()):
        pairs = ",".join(f"{key}={as_written(value)}" for key, value in zip(options, values, strict=True))
        yield f"{name}{',' if ':' in name else ':'}{pairs}"


def make_config(settings: dict[str, Any]) -> Config:
    """A `Config` from plain values, whose keys and types are checked."""
    _require_known(settings, Config)
    if isinstance(settings.get("files"), dict):
        _require_known(settings["files"], Files)
    for key, kind in get_type_hints(Config).items():
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        if choices and (value := settings.get(key, choices[0])) not in choices:
            raise InputError(
                f"There is no {key} {value!r}.{suggest(value, choices)} Use {' or '.join(choices)}."
            )
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error).replace('$.', '')}.") from error


def _require_known(settings: dict[str, Any], struct: type[msgspec.Struct]) -> None:
    keys = struct.__struct_fields__
    for key in settings:
        if key not in keys:
            raise InputError(f"There is no key {key!r}.{suggest(key, keys)} The keys are {', '.join(keys)}.")


def read_config(path: str | os.PathLike[str]) -> Config:
    """Read a TOML file. Paths in it are relative to its folder, and may hold `~` and `$VARIABLES`."""
    try:
        config = make_config(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    folder = Path(path).parent
    config.datasets = [_beside(folder, name) for name in config.datasets]
    config.plugins = [_beside(folder, name) for name in config.plugins]
    for role, files in config.files.given().items():
        located = (
            [_located(folder, file) for file in files] if isinstance(files, list) else _located(folder, files)
        )
        setattr(config.files, role, located)
    return config


def _located(folder: Path, file: str) -> str:
    path, mark, columns = file.partition("::")
    return str((folder / Path(os.path.expandvars(path)).expanduser()).absolute()) + mark + columns


def _beside(folder: Path, name: str) -> str:
    """Tells a path from the name of a dataset or module: it has a slash, or a suffix and exists."""
    path = _located(folder, name)
    has_slash = "/" in name.partition(":")[0] or Path(name).is_absolute()  # one in a SPEC's options is none
    return path if has_slash or name.startswith("$") or ("." in name and Path(path).exists()) else name
