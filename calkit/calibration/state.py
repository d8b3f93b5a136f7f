"""The state of a fitted calibrator, and its application to a graph."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.errors import InputError, PluginError
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context, Shapes
from calkit.utils import checks
from calkit.utils.torch_state import plain_torch


@dataclass
class Fitted:
    """With `multilabel`, `module` is a ModuleList with a two-class module for each label.

    `train` and `known` belong to the graph that has the given `fingerprint`, and are never used on another.
    Nor is `known` used with other features: samples on one mesh share their edges, but not their labels.
    """

    module: Any
    shapes: Shapes
    multilabel: bool
    reads: set[str]
    epochs: int = 0
    history: dict[str, Tensor] = field(default_factory=dict)
    fingerprint: str | None = None
    train: Tensor | None = None
    known: Tensor | None = None
    feature_fingerprint: str | None = None

    def remember(self, graph: Graph | None, train: Tensor, known: Tensor) -> None:
        """Keeps those of `train` and `known` that the module reads, and what tells their graph."""
        if graph is not None and self.reads & {"train", "known"}:
            self.fingerprint = graph.fingerprint
        if "train" in self.reads:
            self.train = train.clone()
        if "known" in self.reads:
            self.known = known
            self.feature_fingerprint = None if graph is None else graph.feature_fingerprint

    def apply(
        self, name: str, graph: Graph | None, logits: Tensor, train: Any, known: Any
    ) -> dict[str, Tensor]:
        """The module's details, with the calibrated "logits" among them."""
        if logits.shape[1] != self.shapes.classes:
            what = "labels" if self.multilabel else "classes"
            raise InputError(
                f"{name} was fitted for {self.shapes.classes} {what}, but the input has {logits.shape[1]}."
            )
        with plain_torch(logits.device), torch.no_grad():
            graph = checked_graph(graph, logits)
            self.module.to(logits.device)
            if not self.multilabel:
                return _run(name, self.module, self._context(name, graph, logits.float(), train, known))
            each = [
                _run(name, m, Context(graph, two_classes(logits, j)))["logits"]
                for j, m in enumerate(self.module)
            ]
        return {"logits": torch.stack([pair[:, 1] - pair[:, 0] for pair in each], dim=1)}

    def _context(self, name: str, graph: Graph | None, logits: Tensor, train: Any, known: Any) -> Context:
        if graph is None and "graph" in self.reads:
            raise InputError(f"{name} was fitted with a graph, and needs one here too (--edges).")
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


def require_features(name: str, shapes: Shapes, graph: Graph) -> None:
    if shapes.features and graph.num_features != shapes.features:
        raise InputError(
            f"{name} was fitted with {shapes.features} features, but the graph has {graph.num_features}."
        )


def two_classes(logits: Tensor, label: int) -> Tensor:
    return torch.nn.functional.pad(logits[:, label, None].float(), (1, 0))


def _run(name: str, module: Module, context: Context) -> dict[str, Tensor]:
    batch = Batch(context, once=True)
    out = module(batch)
    if not isinstance(out, Tensor) or out.shape != context.logits.shape:
        came = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise PluginError(f"{name} must return logits of the shape {list(context.logits.shape)}, not {came}.")
    checks.require_finite(out, f"The output of {name}")
    return batch.details | {"logits": out}
