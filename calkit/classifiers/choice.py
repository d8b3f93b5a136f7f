"""From a SPEC to the classifier that suits the data and the protocol."""

from collections.abc import Iterable
from typing import Any

from calkit.classifiers.classifier import Classifier
from calkit.errors import InputError, suggest
from calkit.graph import Graph
from calkit.paper import PAPER_DATASETS, PROTOCOLS
from calkit.registry import Registry

PAPER_CONFIGS = {"baseline": "", "gets": "/gets"}  # what each adds to the name of a preset
_ROWS = {"graph": "whole graphs", "pair": "pairs of nodes (--links)"}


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
        raise InputError(
            f"The classifier {classifier.name!r} classifies {_ROWS[classifier.rows]}, not nodes."
        )
    return classifier


def graph_classifier(registry: Registry, spec: str, protocol: str) -> Classifier:
    classifier = _made(registry, _standing_for(registry, spec, "on_graphs"), protocol, "paper/maxent", {})
    if classifier.rows != "graph":
        raise InputError(f"The classifier {classifier.name!r} cannot classify whole graphs. Use 'gcn'.")
    return classifier


def link_classifier(registry: Registry, spec: str, graph: Graph) -> Classifier:
    """A node classifier serves too: its outputs are the embeddings."""
    offered = {"weight_decay": 0.0} if graph.features is None else {}
    classifier = registry.create("classifier", _standing_for(registry, spec, "on_pairs"), offered=offered)
    if classifier.rows == "graph":
        raise InputError(f"The classifier {classifier.name!r} cannot score pairs of nodes. Use 'gcn'.")
    return classifier


def _standing_for(registry: Registry, spec: str, attribute: str) -> str:
    name, colon, options = spec.partition(":")
    other = getattr(registry.entry("classifier", name.strip()).factory, attribute, None)
    return (other or name) + colon + options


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
