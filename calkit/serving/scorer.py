"""A calibrator together with one pass over a graph."""

import copy
import os
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.file_format import SCORER, SavedScorer, write_file
from calkit.calibration.prediction import Prediction
from calkit.calibration.prior import read_prior
from calkit.errors import InputError
from calkit.nn.context import Context
from calkit.nn.new_nodes import NewNodes
from calkit.serving.arrivals import Arrivals, as_existing
from calkit.serving.surroundings import LocalContext, Surroundings
from calkit.utils import checks
from calkit.utils.torch_state import plain_torch

Details = dict[str, Tensor]
_CPU = torch.device("cpu")


class Scorer:
    """What `prepare` returns. It lives on the CPU and never changes, so threads can share it.

    `tables` has the classifier's "scores", the pass's details under "output.", what each module kept under
    "kept.0." and so on, and any edges and features under "graph.". The details are those before any prior.
    """

    def __init__(self, calibrator: Calibrator, facts: SavedScorer, tables: dict[str, Tensor]) -> None:
        self.calibrator, self.facts, self.tables = calibrator, facts, tables
        self._state, self._task = calibrator.fitted, calibrator.fitted.task
        self._outputs, self._graph = self._under("output."), self._under("graph.")
        self._kept = [self._graph | self._under(f"kept.{part}.") for part in range(len(self._state.modules))]

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): t for name, t in self.tables.items() if name.startswith(prefix)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.calibrator.name}, nodes={self.num_nodes})"

    @property
    def num_nodes(self) -> int:
        return self.facts.nodes

    def predict(self, nodes: Any = None) -> Prediction:
        """For nodes of the graph: their numbers in any order, or a mask; by default all."""
        rows = self._rows(nodes)
        details = {name: table.index_select(0, rows) for name, table in self._outputs.items()}
        return self._prediction(self.tables["scores"].index_select(0, rows), details)

    def predict_proba(self, nodes: Any = None) -> Tensor:
        """[len(nodes), K]: `predict(nodes).probs`."""
        return self.predict(nodes).probs

    def predict_new(self, logits: Any = None, **arguments: Any) -> Tensor:
        """[M, K] for M new nodes: `prediction_for_new(...).probs`."""
        return self.prediction_for_new(logits, **arguments).probs

    def prediction_for_new(
        self,
        logits: Any = None,
        *,
        probs: Any = None,
        features: Any = None,
        neighbours: Any = None,
        edge_weights: Any = None,
    ) -> Prediction:
        """For nodes that the graph lacks. Each is scored as if it alone had joined, and none is added.

        `neighbours` has, for each row, a list of the graph's nodes to which it has edges, both ways.
        `edge_weights` has the same shape, and the units of the graph's weights.
        """
        with plain_torch(_CPU):
            arrivals = self._arrivals(logits, probs, features, neighbours, edge_weights)
            return self._prediction(arrivals.scores, self._details_of(arrivals))

    def under_prior(self, prior: Any) -> Self:
        """A scorer with the same tables, for other class shares; see `Calibrator.predict`."""
        other = copy.copy(self)
        other.tables = {name: table for name, table in self.tables.items() if name != "prior"}
        if prior is not None:
            scores, known = self.tables["scores"], self._graph.get("known")
            with plain_torch(_CPU):
                other.tables["prior"] = self._moved(scores, self._outputs, prior, known)[1]
        return other

    def save(self, path: str | os.PathLike[str]) -> None:
        """One file, which `calkit.load` maps into memory. It holds labels, and what tells of the features."""
        fields, tensors = self._stored()
        own = {SCORER + name: table for name, table in self.tables.items()}
        write_file(path, fields | {"scorer": self.facts}, tensors | own)

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self._state.stored(self.calibrator, self.calibrator.metadata, embed_labels=False)

    def _rows(self, nodes: Any) -> Tensor:
        if nodes is None:
            return torch.arange(self.num_nodes, device=_CPU)
        return as_existing(nodes, self.num_nodes, "nodes")

    def _prediction(self, scores: Tensor, details: Details) -> Prediction:
        prior = self.tables.get("prior")
        if prior is not None:
            details = self._moved(scores, details, prior)[0]
        return Prediction(self._task, scores, details, prior)

    def _moved(
        self, scores: Tensor, details: Details, prior: Any, known: Tensor | None = None
    ) -> tuple[Details, Tensor]:
        task = self._task
        outputs = [details | {"logits": part} for part in task.split_logits(details["logits"])]
        contexts = [Context(None, part, known=known) for part in task.split_logits(scores)]
        contexts[0].reads.update(() if known is None else ["known"])
        outputs, prior = self._state.under_prior(outputs, contexts, read_prior(task, prior, scores.shape[1]))
        return task.join(outputs), prior

    def _arrivals(self, logits: Any, probs: Any, *given: Any) -> Arrivals:
        name, classes = self.calibrator.name, self._state.shapes.classes
        if self.facts.typed and self.facts.reads_graph:
            raise InputError(
                "New nodes cannot join a graph with several types. Add them to it, and call prepare again."
            )
        scores = self._task.read_scores(logits, probs).cpu()
        if scores.shape[1] != classes:
            raise InputError(
                f"{name} was fitted for {classes} {self._task.columns}, but the input has {scores.shape[1]}. "
                "Even one new node is a table, with one row."
            )
        return Arrivals.of(self.facts, scores, *given)

    @torch.no_grad()
    def _details_of(self, arrivals: Arrivals) -> Details:
        state, parts = self._state, self._task.split_logits(arrivals.scores.float())
        if "graph" not in state.reads:
            return self._task.join(state.outputs([Context(None, part) for part in parts]))
        if has_own_way(self.calibrator):
            return self._task.join(list(self._by_their_own_way(arrivals, parts)))
        each = [self._by_hops(arrivals, row) for row in range(len(arrivals.scores))]
        return {name: torch.cat([details[name] for details in each]) for name in self._outputs}

    def _by_their_own_way(self, arrivals: Arrivals, parts: list[Tensor]) -> Iterator[Details]:
        edges = arrivals.owners, arrivals.neighbours, arrivals.weights
        for module, logits, kept in zip(self._state.modules, parts, self._kept, strict=True):
            new = NewNodes(logits, arrivals.features, *edges, kept)
            with torch.inference_mode():  # which saves a fifth of the time of so many small operations
                out = module.at_new_nodes(new)  # type: ignore[operator]
            checks.require_finite(out, f"The output of {self.calibrator.name}")
            yield {name: table.clone() for name, table in (new.details | {"logits": out}).items()}

    def _by_hops(self, arrivals: Arrivals, row: int) -> Details:
        if (hops := self.calibrator.hops) is None:
            raise InputError(
                f"{self.calibrator.name} cannot score new nodes, since it, or an expert or a gate in it, "
                "does not say how far it reads. Give that an attribute hops: see docs/serving.md."
            )
        around = Surroundings.of(self._graph, arrivals, row, hops)
        parts = self._task.split_logits(around.rows(self.tables["scores"], arrivals.scores[row]).float())
        contexts: list[Context] = [
            LocalContext(around, part, self._graph, kept)
            for part, kept in zip(parts, self._kept, strict=True)
        ]
        return self._task.join(self._state.outputs(contexts, torch.tensor([len(around.nodes)])))


def has_own_way(calibrator: Calibrator) -> bool:
    """Whether its module scores new nodes itself, from what it has kept."""
    return hasattr(calibrator.fitted.modules[0], "at_new_nodes")
