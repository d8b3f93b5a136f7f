"""The data of an experiment: named datasets, or the user's own files."""

import warnings
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from calkit import collections
from calkit.data import Dataset, Links, Split, paper_split, split_edges
from calkit.data.links import Negatives
from calkit.data.resolving import resolve
from calkit.data.splits import complete_split, published_split
from calkit.errors import CalibrationWarning, InputError
from calkit.experiment.config import DEFAULT_DATASET, SCORES, Config
from calkit.io import FileSpec, Inputs, load_inputs
from calkit.io.spec import each_file
from calkit.registry import Registry
from calkit.task import Task

if TYPE_CHECKING:
    Data = Dataset | Links | collections.GraphSet

GIVEN = "given"  # stands for the classifier and the loss behind the user's own logits


@dataclass
class Source:
    """A dataset, with the parts of the split that the user brought, and their logits by classifier."""

    name: str
    data: "Data"
    logits: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[str, Tensor] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list, compare=False)  # what was read from each file
    groups: list[str] | None = field(default=None, compare=False)  # no classifier depends on them
    negatives: Negatives | None = None  # if each run holds edges out of the graph, and predicts those

    @property
    def task(self) -> Task:
        return Task("pair") if self.negatives else self.data.task

    def data_of(self, seed: int) -> "Data":
        """What the run with this seed works on."""
        if self.negatives is None:
            return self.data
        return replace(split_edges(self.data.graph, self.negatives, seed), name=self.name)

    def description(self) -> str:
        """For the report: the graph's types and weights, or "" if it has neither."""
        if (graph := self.data.graph) is None:
            return ""
        sentences = ["The edges have weights."] * (graph.merged().weights is not None)
        if types := graph.types:
            nodes = ", ".join(f"{name} ({count:,})" for name, count in types.counts.items())
            edges = ", ".join(f"{' '.join(key)} ({matrix.nnz:,})" for key, matrix in types.relations.items())
            sentences.append(f"Nodes: {nodes}. Edges: {edges}. The scores are for the type {types.scored}.")
        return " ".join(sentences)

    def split(self, config: Config, run: int) -> Split | None:
        """The run's split, or None where it is left to chance and to the shifts."""
        if self.parts:
            return complete_split(self.data.labels, self.parts, config.seed + run, not self.logits)
        if config.split == "published":
            partition, masks = getattr(self.data, "partition", None), getattr(self.data, "masks", {})
            return partition or published_split(self.data.labels, masks, run)
        if config.protocol == "paper" and self.task.rows == "node":
            return paper_split(self.data.labels)
        return None


def load_sources(config: Config, registry: Registry) -> list[Source]:
    if config.links == "none":
        return _labelled_sources(config, registry)
    given = config.files.given()
    if given.keys() - {"edges", "features"} or config.split == "published" or config.protocol == "paper":
        raise InputError(
            "--links makes its own pairs, labels and split from a --dataset, or from --edges and --features. "
            "For scores of your own, pass --pairs instead."
        )
    sources = [_own_graph(config)] if given else _labelled_sources(config, registry)
    for source in sources:
        if source.task.rows == "graph":
            raise InputError(f"--links needs one graph, but {source.name} is a set of graphs.")
        source.negatives = config.links
    return sources


def _own_graph(config: Config) -> Source:
    if config.files.edges is None or config.datasets:
        raise InputError("Pass either --dataset or --edges with --links.")
    inputs = load_inputs(**config.files.given(), directed=config.directed)
    name, unknown = (
        FileSpec.parse(each_file(config.files.edges)[0]).path.stem,
        torch.full((len(inputs.nodes),), -1),
    )
    return Source(name, Dataset(name, inputs.graph, unknown, 2), summary=inputs.summary)  # type: ignore[arg-type]


def _labelled_sources(config: Config, registry: Registry) -> list[Source]:
    if config.files.given():
        return [_own_source(config, registry)]
    if config.classes or config.multilabel or config.node_type:
        raise InputError(
            "--classes, --multilabel and --node-type describe your own files: pass --labels too."
        )
    typed = list(dict.fromkeys(config.datasets or [DEFAULT_DATASET]))
    # All are resolved first, so that a misspelt name is reported before anything is downloaded.
    resolved = [resolve(registry, name) for name in typed]
    loaded = [each.load(config.protocol, config.directed) for each in resolved]
    names = [data.name for data in loaded]
    return [
        Source(data.name if names.count(data.name) == 1 else name, data)
        for name, data in zip(typed, loaded, strict=True)
    ]


def _own_source(config: Config, registry: Registry) -> Source:
    _require_enough_files(config)
    scores: list[tuple[str, Any]] = [(role, file) for role, file in config.files.each() if role in SCORES]
    others: dict[str, Any] = {role: file for role, file in config.files.given().items() if role not in SCORES}
    others |= {"node_type": config.node_type, "plain_edges": config.protocol == "paper"}
    options: dict[str, Any] = {"directed": config.directed, "multilabel": config.multilabel}
    inputs = load_inputs(**dict(scores[:1]), **others, **options, class_names=config.classes)
    parts = {part: nodes for part in Split._fields if (nodes := getattr(inputs, part)) is not None}
    avoids_training = (
        parts.keys() >= {"calibration", "test"} or "train" in parts or config.split == "published"
    )
    if scores and not avoids_training:
        warnings.warn(
            "Without --train, nodes that your classifier was trained on may be drawn for calibration "
            "and test, which makes the scores look better than they are.",
            CalibrationWarning,
            stacklevel=1,
        )
    if inputs.labels is None:
        data = _dataset_of(inputs, config, registry)
    else:
        name = FileSpec.parse(each_file(others.get("edges") or others["labels"])[0]).path.stem
        graph: Any = inputs.graph
        data = Dataset(name, graph, inputs.labels, inputs.classes)
        if inputs.pairs is not None:
            data = Links(name, graph, inputs.pairs, inputs.labels, inputs.classes)
    options["pairs"] = config.files.pairs
    tables = [inputs, *(_scores_like(inputs, role, file, options) for role, file in scores[1:])]
    logits = {
        name: data.task.read_scores(table.logits, table.probs)
        for name, table in zip(_classifier_names([file for _, file in scores]), tables, strict=False)
    }
    summary = [line for table in tables for line in table.summary]
    return Source(
        data.name, data, logits, parts, summary, None if inputs.groups is None else inputs.groups.tolist()
    )


def _scores_like(first: Inputs, role: str, file: str, options: dict[str, Any]) -> Inputs:
    """Another classifier's scores, for the same nodes and classes."""
    later = load_inputs(**{role: file}, **options, fitted=first.layout)  # type: ignore[arg-type]
    if not later.nodes.ids.equals(first.nodes.ids):
        raise InputError(f"To be compared, {later.nodes} must be the same as {first.nodes}.")
    return later


def _classifier_names(files: list[str]) -> list[str]:
    """Each file's name=, or else what tells them apart: their stems, their columns or all their text."""
    specs = [FileSpec.parse(file) for file in files]
    stems, columns = [spec.path.stem for spec in specs], [",".join(spec.use) for spec in specs]
    for defaults in ([GIVEN] if len(files) == 1 else stems, columns, files):
        names = [spec.name or default for spec, default in zip(specs, defaults, strict=True)]
        if all(names) and len(set(names)) == len(names):
            return names
    raise InputError("Two files of scores have the same name. Give each its own with FILE::name=NAME.")


def _require_enough_files(config: Config) -> None:
    files = config.files
    has_scores = bool(files.logits or files.probs)
    if files.pairs and not (has_scores and files.labels):
        raise InputError(
            "--pairs needs their --labels and their --logits or --probs. To train, pass --links."
        )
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


def _dataset_of(inputs: Inputs, config: Config, registry: Registry) -> "Data":
    """The named dataset that the user's logits belong to."""
    data = resolve(registry, config.datasets[0]).load(config.protocol, config.directed)
    same_sizes = len(inputs.nodes) == len(data.labels) and inputs.classes == data.classes
    if not (same_sizes and inputs.nodes.are_positions):
        raise InputError(
            f"{data.name} has {data.classes} classes and the ids 0 to {len(data.labels) - 1}, but "
            f"{inputs.nodes.origin} has {inputs.classes} classes and {len(inputs.nodes)} rows, "
            f"with ids up to {inputs.nodes.name(len(inputs.nodes) - 1)!r}."
        )
    return data
