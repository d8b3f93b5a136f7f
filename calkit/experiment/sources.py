"""The data of an experiment: named datasets, or the user's own files."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from calkit import collections
from calkit.data import Dataset, Split, load_dataset, locate_dataset, paper_split
from calkit.data.splits import complete_split, published_split
from calkit.errors import CalibrationWarning, InputError
from calkit.experiment.config import DEFAULT_DATASET, Config
from calkit.task import Task

if TYPE_CHECKING:
    from calkit.io import Inputs

    Data = Dataset | collections.GraphSet


@dataclass
class Source:
    """A dataset, with the logits and the parts of the split that the user brought."""

    name: str
    data: "Data"
    logits: Tensor | None = None
    parts: dict[str, Tensor] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        return self.data.task

    def split(self, config: Config, run: int) -> Split | None:
        """The run's split, or None where it is left to chance and to the shifts."""
        if self.parts:
            return complete_split(self.data.labels, self.parts, config.seed + run, self.logits is None)
        if config.split == "published":
            partition, masks = getattr(self.data, "partition", None), getattr(self.data, "masks", {})
            return partition or published_split(self.data.labels, masks, run)
        if config.protocol == "paper" and self.task.rows == "node":
            return paper_split(self.data.labels)
        return None


def load_sources(config: Config) -> list[Source]:
    if config.files.given():
        return [_own_source(config)]
    if config.classes or config.multilabel:
        raise InputError("--classes and --multilabel describe your own files: pass --labels too.")
    typed = list(dict.fromkeys(config.datasets or [DEFAULT_DATASET]))
    for name in typed:
        if not collections.is_collection(name):
            locate_dataset(name)  # a misspelt name is reported before anything is downloaded
    loaded = [_load(name, config) for name in typed]
    names = [data.name for data in loaded]
    return [
        Source(data.name if names.count(data.name) == 1 else name, data)
        for name, data in zip(typed, loaded, strict=True)
    ]


def _load(name: str, config: Config) -> "Data":
    if collections.is_collection(name):
        return collections.load_collection(name)
    return load_dataset(name, config.protocol, config.directed)


def _own_source(config: Config) -> Source:
    from calkit.io import load_inputs

    _require_enough_files(config)
    multilabel = config.multilabel
    inputs = load_inputs(
        **config.files.given(), directed=config.directed, multilabel=multilabel, class_names=config.classes
    )
    parts = {part: nodes for part in Split._fields if (nodes := getattr(inputs, part)) is not None}
    logits = None
    if inputs.logits is not None or inputs.probs is not None:
        logits = Task.of(multilabel).read_scores(inputs.logits, inputs.probs)
        if not (parts.keys() >= {"calibration", "test"} or "train" in parts or config.split == "published"):
            warnings.warn(
                "Without --train, nodes that your classifier was trained on may be drawn for calibration "
                "and test, which makes the scores look better than they are.",
                CalibrationWarning,
                stacklevel=1,
            )
    if inputs.labels is None:
        data = _dataset_of(inputs, config)
    else:
        name = Path(config.files.edges or config.files.labels or "").stem
        data = Dataset(name, inputs.graph, inputs.labels, inputs.classes)  # type: ignore[arg-type]
    return Source(data.name, data, logits, parts)


def _require_enough_files(config: Config) -> None:
    files = config.files
    has_scores = bool(files.logits or files.probs)
    if config.datasets:
        if files.labels or files.edges or files.features or len(config.datasets) > 1 or not has_scores:
            raise InputError(
                "One --dataset can be combined with your own --logits or --probs and their split. "
                "For a graph of your own, pass --edges and --labels and leave --dataset out."
            )
    elif not files.labels:
        raise InputError("Pass --labels with your own files.")
    elif not files.edges and (files.features or not has_scores):
        raise InputError("Pass --edges. Only --logits or --probs with --labels can do without a graph.")
    if config.split == "published" and (files.train or files.calibration or files.test):
        raise InputError("Pass either --split published or a split of your own.")


def _dataset_of(inputs: "Inputs", config: Config) -> "Data":
    """The named dataset that the user's logits belong to."""
    data = _load(config.datasets[0], config)
    same_sizes = len(inputs.nodes) == len(data.labels) and inputs.classes == data.classes
    if not (same_sizes and inputs.nodes.are_positions):
        raise InputError(
            f"{data.name} has {data.classes} classes and the ids 0 to {len(data.labels) - 1}, but "
            f"{inputs.nodes.origin} has {inputs.classes} classes and {len(inputs.nodes)} rows, "
            f"with ids up to {inputs.nodes.name(len(inputs.nodes) - 1)!r}."
        )
    return data
