"""What `fit` and `apply` do for a decision rule."""

from typing import Any

import torch
from torch import Tensor

from calkit.calibration.examples import Examples
from calkit.errors import InputError
from calkit.io import Inputs
from calkit.io.formats.cells import to_arrow
from calkit.registry import Registry
from calkit.rules import Decision, Rule

_HELD_OUT_IDS = "held_out_ids"  # in the metadata, since a node's number changes when others are added


def make_rule(registry: Registry, spec: str, calibrator: str | None) -> Rule:
    if calibrator is None:
        return registry.create("rule", spec)
    if "calibrator" in registry.prepare("rule", spec)[1]:
        raise InputError("Name the calibrator once: with -c, or in --rule.")
    return registry.create("rule", spec, given={"calibrator": calibrator})


def fit_rule(rule: Rule, examples: Examples, data: Inputs) -> None:
    rule.fit_examples(examples, data.held_out, data.groups if rule.needs_groups else None)
    rule.metadata[_HELD_OUT_IDS] = data.nodes.ids.take(to_arrow(rule.held_out.cpu().numpy())).to_pylist()


def held_out_results(rule: Rule, examples: Examples, data: Inputs) -> dict[str, Any]:
    """They were drawn by their weights, but for a promise by class only within each class."""
    if not len(rule.held_out):
        return {}
    groups = data.groups if rule.needs_groups else None
    decision = rule.apply(examples.any_graph, examples.logits, groups=groups, pairs=examples.pairs)
    weights = examples.weights if rule.per_class else None
    results = decision.results(examples.labels, nodes=rule.held_out, weights=weights, groups=data.groups)
    return {f"{rule.name} on its held-out nodes": results}


def apply_rule(rule: Rule, data: Inputs, **arguments: Any) -> Decision:
    held_out = _renumbered(rule, data) if data.held_out is None else data.held_out
    return rule.apply(data.graph, data.logits, held_out=held_out, groups=data.groups, **arguments)


def _renumbered(rule: Rule, data: Inputs) -> Tensor | None:
    """The held-out nodes, if they are all here, but under other numbers than in the fit."""
    import pyarrow as pa

    ids = rule.metadata.get(_HELD_OUT_IDS)
    if not ids or rule.fitted.fingerprint is None or data.known is None:
        return None
    try:
        nodes = torch.tensor(data.nodes.find(pa.array(ids)), dtype=torch.int64)
    except InputError:
        return None  # the rule says what it needs
    if nodes.equal(rule.held_out.cpu()):
        return None
    data.require_labels(nodes.to(data.known.device), f" It is one of those that set {rule.name}'s threshold.")
    return nodes
