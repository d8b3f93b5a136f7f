"""The state of a fitted calibrator, and its application to a graph."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from calkit.calibration.file_format import WEIGHTS, Sizes
from calkit.calibration.prior import estimate_prior, moved
from calkit.errors import InputError, PluginError
from calkit.graph import Graph
from calkit.graph.pairs import Pairs
from calkit.nn.batch import Batch
from calkit.nn.context import Context, Shapes
from calkit.registry.configurable import Configurable
from calkit.task import Task
from calkit.utils import checks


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
    class_shares: list[list[float]] | None  # for each part, among the calibration nodes
    epochs: int = 0
    history: dict[str, Tensor] = field(default_factory=dict)
    fingerprint: str | None = None
    train: Tensor | None = None
    known: Tensor | None = None
    feature_fingerprint: str | None = None
    edge_weights: bool = True  # whether it reads them; paper presets and files from calkit 0.1.0 do not
    graph_size: tuple[int, int] | None = None  # the fitted graph's nodes and edges, if it reads one

    @property
    def module(self) -> Module:
        return ModuleList(self.modules) if self.task.multilabel else self.modules[0]

    def remember(self, graph: Graph | None, train: Tensor, known: Tensor) -> None:
        """Keeps those of `train` and `known` that the module reads, and what tells their graph."""
        if graph is not None and self.reads & {"train", "known"}:
            self.fingerprint = self._fingerprint_of(graph)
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
            "shapes": Sizes(
                self.shapes.classes,
                self.shapes.features,
                self.shapes.max_degree,
                relations=self.shapes.relations,
                pairs=self.shapes.pairs,
            ),
            "multilabel": self.task.multilabel,
            "reads": sorted(self.reads),
            "class_shares": self.class_shares,
            "epochs": self.epochs,
            "fingerprint": self.fingerprint,
            "feature_fingerprint": self.feature_fingerprint,
            "edge_weights": self.edge_weights,
            "graph_size": self.graph_size,
        }
        extra = {"train": self.train, "known": self.known if embed_labels else None}
        kept = {name: tensor for name, tensor in extra.items() if tensor is not None}
        return fields, self.module.state_dict(prefix=WEIGHTS) | kept

    def require_features(self, graph: Graph | None) -> None:
        if not isinstance(graph, Graph) or not self.reads & {"graph", "pairs"}:
            return
        graph.require_unchanged()
        if self.shapes.features not in (0, graph.num_features):
            raise InputError(
                f"{self.name} was fitted with {self.shapes.features} features, "
                f"but the graph has {graph.num_features}."
            )

    def contexts(
        self, graph: Graph | None, logits: Tensor, train: Any, known: Any, pairs: Pairs | None = None
    ) -> list[Context]:
        """What each module is applied to."""
        if logits.shape[1] != self.shapes.classes:
            raise InputError(
                f"{self.name} was fitted for {self.shapes.classes} {self.task.columns}, "
                f"but the input has {logits.shape[1]}."
            )
        self._require_rows(graph, pairs)
        parts = self.task.split_logits(logits.float())
        return [self._context(graph, part, train, known, pairs) for part in parts]

    def _require_rows(self, graph: Graph | None, pairs: Pairs | None) -> None:
        if pairs is None and "pairs" in self.reads:
            raise InputError(
                f"{self.name} was fitted on pairs of a graph's nodes, and needs both here too: "
                "pass a graph (--edges) and pairs= (--pairs)."
            )
        if pairs is not None and "graph" in self.reads:
            raise InputError(f"{self.name} was fitted on nodes, so it cannot calibrate pairs.")
        if graph is None and "graph" in self.reads:
            raise InputError(
                f"{self.name} was fitted with a graph, and needs one here too: pass a graph (--edges)."
            )

    @torch.no_grad()
    def outputs(self, contexts: list[Context], rows: Tensor | None = None) -> list[dict[str, Tensor]]:
        """Each module's details at `rows`, with the calibrated "logits" among them."""
        outputs = []
        for module, context in zip(self.modules, contexts, strict=True):
            batch, scored = Batch(self.for_module(context), rows, once=True), len(context.logits)
            output = _run(self.name, module.to(context.logits.device), batch)
            outputs.append(
                {name: t[:scored] for name, t in output.items()} if batch.size > scored else output
            )
        return outputs

    def for_module(self, context: Context) -> Context:
        """The graph as the modules read it: all types merged, and without weights if they ignore those."""
        return context.for_modules(self.edge_weights) if "graph" in self.reads else context

    def _fingerprint_of(self, graph: Graph) -> str:
        return (graph if self.edge_weights else graph.without_weights()).fingerprint

    def under_prior(
        self, outputs: list[dict[str, Tensor]], contexts: list[Context], priors: list[Tensor | None]
    ) -> tuple[list[dict[str, Tensor]], Tensor]:
        """The outputs for other class shares, and those shares. Where they are None, they are estimated."""
        if self.class_shares is None:
            raise InputError(
                f"{self.name} was saved without its class shares, which prior needs. Fit it again."
            )
        results, used = [], []
        for output, context, shares, prior in zip(outputs, contexts, self.class_shares, priors, strict=True):
            fitted = torch.tensor(shares, dtype=torch.float64)
            if prior is None:
                # Labelled nodes are often chosen by class, so they say little about the others.
                unlabelled: Any = (context.known < 0).nonzero()[:, 0] if "known" in context.reads else []
                prior = estimate_prior(
                    output["logits"][unlabelled] if len(unlabelled) else output["logits"], fitted
                )
            results.append(moved(output, context.logits.argmax(1), fitted, prior))
            used.append(prior)
        return results, torch.stack(used)[:, 1] if self.task.multilabel else used[0]

    def _context(
        self, graph: Graph | None, logits: Tensor, train: Any, known: Any, pairs: Pairs | None
    ) -> Context:
        name = self.name
        if self.task.multilabel:
            return Context(graph, logits, pairs=pairs)
        same = (
            graph is not None
            and self.fingerprint is not None
            and self._fingerprint_of(graph) == self.fingerprint
        )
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
            "Pass them as known= (--known), with -1 where a label is unknown."
            + ("" if same else " For a mini-batch, see prepare and n_id= in docs/serving.md."),
        }
        if train is not None:
            train = checks.as_nodes(train, len(logits), "train", allow_empty=True).to(logits.device)
        if known is not None:
            if logits.shape[1] > 2 and checks.as_tensor(known, "known").dtype == torch.bool:
                raise InputError(
                    "known is a mask, but it must hold each node's class, with -1 where unknown."
                )
            known = checks.as_known(known, *logits.shape).to(logits.device)
        return Context(graph, logits, train, known, missing, pairs)

    def _has_other_features(self, graph: Graph) -> bool:
        if self.feature_fingerprint is None or graph.features is None:
            return False
        return graph.feature_fingerprint != self.feature_fingerprint


def _run(name: str, module: Module, batch: Batch) -> dict[str, Tensor]:
    out, shape = module(batch), batch.logits.shape
    out = batch.take(out) if isinstance(out, Tensor) and out.ndim else out
    if not isinstance(out, Tensor) or out.shape != shape:
        came = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise PluginError(f"{name} must return logits of the shape {list(shape)}, not {came}.")
    checks.require_finite(out, f"The output of {name}")
    return batch.details | {"logits": out}
