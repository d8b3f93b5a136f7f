"""From a SPEC to the classifier that suits the data and the protocol."""

from collections.abc import Iterable
from typing import Any

from calkit.classifiers.classifier import Classifier
from calkit.errors import InputError, suggest
from calkit.graph import Graph
from calkit.paper import PAPER_DATASETS, PROTOCOLS
from calkit.registry import Registry

PAPER_CONFIGS = {"baseline": "", "gets": "/gets"}  # what each adds to the name of a preset


def node_classifier(
    registry: Registry, spec: str, graph: Graph, dataset: str | None, protocol: str, paper_config: str
) -> Classifier:
    _require_choice("paper_config", paper_config, PAPER_CONFIGS)
    preset = f"paper/{dataset}{PAPER_CONFIGS[paper_config]}" if dataset in PAPER_DATASETS else "paper/other"
    offered: dict[str, Any] = {}
    if graph.features is None:
        # A node's embedding gets a gradient of about 1 / nodes, which any weight decay would drown.
        preset, offered = "paper/featureless", {"weight_decay": 0.0}
    classifier = _made(registry, spec, protocol, preset, offered)
    if classifier.rows != "node":
        raise InputError(f"The classifier {classifier.name!r} classifies whole graphs, not nodes.")
    return classifier


def graph_classifier(registry: Registry, spec: str, protocol: str) -> Classifier:
    name, colon, options = spec.partition(":")
    name = getattr(registry.entry("classifier", name.strip()).factory, "on_graphs", None) or name
    classifier = _made(registry, name + colon + options, protocol, "paper/maxent", {})
    if classifier.rows != "graph":
        raise InputError(f"The classifier {classifier.name!r} cannot classify whole graphs. Use 'gcn'.")
    return classifier


def _made(registry: Registry, spec: str, protocol: str, preset: str, offered: dict[str, Any]) -> Classifier:
    """A classifier that the paper does not have trains alike under both protocols."""
    _require_choice("protocol", protocol, PROTOCOLS)
    entry, typed = registry.prepare("classifier", spec)
    applies = (
        protocol == "paper" and preset in getattr(entry.factory, "presets", ()) and "preset" not in typed
    )
    return registry.create("classifier", spec, offered=offered, given={"preset": preset} if applies else {})


def _require_choice(what: str, value: str, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(
            f"There is no {what} {value!r}: use {', '.join(choices)}.{suggest(str(value), choices)}"
        )
