"""The state of a fitted calibrator, and its application to a graph."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from calkit.calibration.file_format import WEIGHTS, Sizes
from calkit.errors import InputError, PluginError
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context, Shapes
from calkit.registry.configurable import Configurable
from calkit.task import Task
from calkit.utils import checks
from calkit.utils.memory import require_memory
from calkit.utils.torch_state import plain_torch


@dataclass
class Fitted:
    """`modules` has one module for each part of the task.

    `train` and `known` belong to the graph that has the given `fingerprint`, and are never used on another.
    Nor is `known` used with other features: samples on one mesh share their edges, but not their labels.
    """

    name: str
    task: Task
    modules: list[Module]
    shapes: Shapes
    reads: set[str]
    epochs: int = 0
    history: dict[str, Tensor] = field(default_factory=dict)
    fingerprint: str | None = None
    train: Tensor | None = None
    known: Tensor | None = None
    feature_fingerprint: str | None = None

    @property
    def module(self) -> Module:
        return ModuleList(self.modules) if self.task.multilabel else self.modules[0]

    def remember(self, graph: Graph | None, train: Tensor, known: Tensor) -> None:
        """Keeps those of `train` and `known` that the module reads, and what tells their graph."""
        if graph is not None and self.reads & {"train", "known"}:
            self.fingerprint = graph.fingerprint
        if "train" in self.reads:
            self.train = train.clone()
        if "known" in self.reads:
            self.known = known
            self.feature_fingerprint = None if graph is None else graph.feature_fingerprint

    def stored(
        self, model: Configurable, metadata: dict[str, Any], embed_labels: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields of its file's manifest, and the file's tensors."""
        fields = {
            "calibrator": model.name,
            "options": model.options,
            "arguments": model.factory_arguments,
            "metadata": metadata,
            "shapes": Sizes(self.shapes.classes, self.shapes.features, self.shapes.max_degree),
            "multilabel": self.task.multilabel,
            "reads": sorted(self.reads),
            "epochs": self.epochs,
            "fingerprint": self.fingerprint,
            "feature_fingerprint": self.feature_fingerprint,
        }
        nodes = {"train": self.train, "known": self.known if embed_labels else None}
        kept = {name: tensor for name, tensor in nodes.items() if tensor is not None}
        return fields, self.module.state_dict(prefix=WEIGHTS) | kept

    def require_features(self, graph: Graph | None) -> None:
        fitted = self.shapes.features
        if isinstance(graph, Graph) and "graph" in self.reads and fitted and graph.num_features != fitted:
            raise InputError(
                f"{self.name} was fitted with {fitted} features, but the graph has {graph.num_features}."
            )

    def apply(
        self,
        graph: Graph | None,
        logits: Tensor,
        train: Any,
        known: Any,
        memory_needed: Callable[[Shapes, Context], float],
    ) -> dict[str, Tensor]:
        """The module's details, with the calibrated "logits" among them."""
        if logits.shape[1] != self.shapes.classes:
            raise InputError(
                f"{self.name} was fitted for {self.shapes.classes} {self.task.columns}, "
                f"but the input has {logits.shape[1]}."
            )
        outputs = []
        with plain_torch(logits.device), torch.no_grad():
            graph = checked_graph(graph, logits)
            for module, part in zip(self.modules, self.task.split_logits(logits.float()), strict=True):
                context = self._context(graph, part, train, known)
                needed = memory_needed(replace(self.shapes, classes=part.shape[1]), context)
                require_memory(needed, logits.device, f"Applying {self.name}")
                outputs.append(_run(self.name, module.to(logits.device), Batch(context, once=True)))
        return self.task.join(outputs)

    def _context(self, graph: Graph | None, logits: Tensor, train: Any, known: Any) -> Context:
        name = self.name
        if graph is None and "graph" in self.reads:
            raise InputError(f"{name} was fitted with a graph, and needs one here too (--edges).")
        if self.task.multilabel:
            return Context(graph, logits)
        same = graph is not None and self.fingerprint is not None and graph.fingerprint == self.fingerprint
        if train is None and (same or (self.train is not None and not self.train.numel())):
            train = self.train
        other_features = graph is not None and same and known is None and self._has_other_features(graph)
        if known is None and same and not other_features:
            known = self.known
        reason = "they were not saved with it" if same else "this is not the graph that it was fitted on"
        unknown = "this graph has other features than it was fitted on" if other_features else reason
        missing = {
            "train": f"{name} uses the classifier's training nodes, and {reason}. "
            "Pass them as train= (--train).",
            "known": f"{name} uses the known labels of neighbours, and {unknown}. "
            "Pass them as known= (--known), with -1 where a label is unknown.",
        }
        if train is not None:
            train = checks.as_nodes(train, len(logits), "train", allow_empty=True).to(logits.device)
        if known is not None:
            known = checks.as_known(known, *logits.shape).to(logits.device)
        return Context(graph, logits, train, known, missing)

    def _has_other_features(self, graph: Graph) -> bool:
        if self.feature_fingerprint is None or graph.features is None:
            return False
        return graph.feature_fingerprint != self.feature_fingerprint


def checked_graph(graph: Any, logits: Tensor) -> Graph | None:
    if graph is None:
        return None
    if not isinstance(graph, Graph):
        raise InputError(
            f"graph must be a calkit.Graph or None, not {type(graph).__name__}. "
            "Make one with calkit.Graph(edge_index, num_nodes=n) or calkit.Graph.from_pyg(data)."
        )
    if graph.num_nodes != len(logits):
        raise InputError(f"The graph has {graph.num_nodes} nodes, but the logits have {len(logits)} rows.")
    return graph.to(logits.device)


def _run(name: str, module: Module, batch: Batch) -> dict[str, Tensor]:
    out, shape = module(batch), batch.logits.shape
    if not isinstance(out, Tensor) or out.shape != shape:
        came = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise PluginError(f"{name} must return logits of the shape {list(shape)}, not {came}.")
    checks.require_finite(out, f"The output of {name}")
    return batch.details | {"logits": out}
