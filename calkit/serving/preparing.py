"""From a calibrator or a rule, and one pass over a graph, to a scorer; and from a file to one."""

import copy
import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.file_format import SCORER, SavedScorer
from calkit.calibration.loading import load_file
from calkit.calibration.prediction import Prediction
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.context import Context
from calkit.ops.csr import Csr
from calkit.registry import Registry
from calkit.rules.request import Request
from calkit.rules.rule import Rule
from calkit.serving.rule_scorer import RuleScorer
from calkit.serving.scorer import Scorer, has_own_way
from calkit.serving.surroundings import degree_tables, graph_tables
from calkit.utils.torch_state import plain_torch


class _Pass:
    """Runs a calibrator, and gathers what a scorer needs. `rule_hops` is how far a rule will read."""

    def __init__(self, model: Calibrator, rule_hops: int | None = None) -> None:
        self.model, self.rule_hops = model, rule_hops
        self.tables: dict[str, Tensor] = {}

    def __call__(self, graph: Graph | None, logits: Any, **arguments: Any) -> Prediction:
        is_typed = isinstance(graph, Graph) and graph.types is not None
        prediction, scores, contexts = self.model.applied(graph, logits, keep=not is_typed, **arguments)
        rows = {name: t for name, t in prediction.details.items() if t.ndim and len(t) == len(scores)}
        self.tables = {"scores": scores} | _named("output", rows)
        contexts = [self.model.fitted.for_module(context) for context in contexts]
        for part, context in enumerate(contexts):
            self.tables |= _named(f"kept.{part}", context.kept or {})
        self.facts = self._note_graph(graph, contexts[0], len(scores), is_typed)
        return prediction

    def _note_graph(self, given: Graph | None, context: Context, nodes: int, is_typed: bool) -> SavedScorer:
        state = self.model.fitted
        if "known" in context.reads:
            self.tables["graph.known"] = context.known[:nodes]
        reads_graph = "graph" in state.reads
        if given is None or is_typed or not (reads_graph or self.rule_hops):
            return SavedScorer(nodes, reads_graph or (is_typed and bool(self.rule_hops)), is_typed)
        graph, by_hops = context.graph if reads_graph else given, reads_graph and not has_own_way(self.model)
        features = state.shapes.features if reads_graph and self.model.reads_features else 0
        needs_edges = by_hops or self.rule_hops
        tables = graph_tables(graph, by_hops and features > 0) if needs_edges else degree_tables(graph)
        if "train" in context.reads:
            tables["is_train"] = context.logits.new_zeros(nodes, dtype=torch.bool).index_fill_(
                0, context.train, True
            )
        self.tables |= _named("graph", tables)
        weights = state.edge_weights or not reads_graph, graph.weights is not None, graph.usual_weight
        return SavedScorer(nodes, True, False, features, isinstance(graph.features, Csr), *weights)

    def own_tables(self, **more: Tensor | None) -> dict[str, Tensor]:
        """Whatever the caller does to its arrays later must not reach the scorer, so those are copied."""
        tables = self.tables | {name: table for name, table in more.items() if table is not None}
        return {
            name: table.to("cpu", copy=not name.startswith("kept.") or name.endswith(".known")).contiguous()
            for name, table in tables.items()
        }


def require_nodes(model: Calibrator) -> None:
    if model.fitted.task.rows == "pair":
        raise InputError(
            f"{model.name} was fitted on pairs, and a scorer is for nodes. "
            "predict_proba(graph, scores, pairs=) scores new pairs."
        )


def _named(prefix: str, tables: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": table for name, table in tables.items()}


def _frozen(model: Calibrator) -> Calibrator:
    """A copy on the CPU, which a later fit of `model` leaves alone."""
    frozen = copy.copy(model)
    frozen.metadata = copy.deepcopy(model.metadata)
    frozen.state = replace(model.fitted, modules=[copy.deepcopy(m).cpu() for m in model.fitted.modules])
    return frozen


def scorer_of(model: Calibrator, graph: Graph | None, logits: Any, prior: Any, **arguments: Any) -> Scorer:
    require_nodes(model)
    run = _Pass(model)
    with plain_torch(torch.device("cpu")):
        run(graph, logits, **arguments)
        return Scorer(_frozen(model), run.facts, run.own_tables()).under_prior(prior)


def rule_scorer_of(rule: Rule, request: Request, held_out: Any, prior: Any) -> RuleScorer:
    run = _Pass(rule.calibrator, rule.hops)
    with plain_torch(request.logits.device):
        decision, request = rule.decision_on(
            request,
            held_out,
            lambda given: run(given.graph, given.logits, train=given.train, known=given.known),
        )
        frozen, thresholds = copy.copy(rule), decision.certificate.thresholds
        certificate = replace(
            decision.certificate, thresholds={name: t.cpu() for name, t in thresholds.items()}
        )
        state = replace(rule.fitted, certificate=certificate, group_names=list(request.group_names))
        vars(frozen).update(_calibrator=_frozen(rule.calibrator), state=state)
        tables = run.own_tables(chosen=decision.chosen, groups=request.groups)
        return RuleScorer(frozen, run.facts, tables).under_prior(prior)


def load(path: str | os.PathLike[str], registry: Registry) -> Any:
    """A calibrator, a rule, or the scorer of either."""
    method, manifest, tensors = load_file(path, registry)
    if manifest.scorer is None:
        return method
    tables = {name.removeprefix(SCORER): t for name, t in tensors.items() if name.startswith(SCORER)}
    if "scores" not in tables or len(tables["scores"]) != manifest.scorer.nodes:
        raise InputError(f"Cannot load {path}. Its manifest is damaged: it does not fit the scorer's tables.")
    return (RuleScorer if isinstance(method, Rule) else Scorer)(method, manifest.scorer, tables)
