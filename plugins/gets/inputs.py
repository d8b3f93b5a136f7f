"""The inputs that the built-in experts and gates can read, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Literal

from torch import Tensor

import calkit
from calkit import Context, Shapes
from calkit.nn import Input, centred_logits, node_features
from calkit_plugins.gets.structure import (
    CENTRALITIES,
    FrozenDegreeTable,
    Node2Vec,
    centralities,
    degree_steps,
)
from calkit_plugins.sources.catalog import SOURCES, Source

Structure = Literal["degree", "centrality", "node2vec"]

# An input with more ways to overfit is scaled down, so it is learnt later, and stopping can leave it out.
_LOGITS_LENGTH, _FEATURES_LENGTH = 0.25, 0.03


def raw_logits(context: Context) -> Tensor:
    return context.logits


@dataclass(frozen=True)
class Inputs:
    """Each method gives one standardised input, or None if the graph lacks it."""

    shapes: Shapes
    feature_width: int = 16
    structure_width: int = 16
    structure_kind: Structure = "degree"

    def logits(self) -> Input:
        return Input(centred_logits, self.shapes.classes, None, True, _LOGITS_LENGTH)

    def features(self) -> Input | None:
        width = self.shapes.features
        return Input(node_features, width, self.feature_width, True, _FEATURES_LENGTH) if width else None

    def structure(self) -> Input:
        if self.structure_kind == "centrality":
            return Input(_centralities, CENTRALITIES, self.structure_width, standardize=True)
        if self.structure_kind == "node2vec":
            return Input(Node2Vec(self.structure_width), self.structure_width, standardize=True)
        return self.degree()

    def degree(self) -> Input:
        steps = degree_steps(self.shapes.max_degree)
        return Input(steps, len(steps.bounds), self.structure_width, standardize=True)

    def evidence(self, source: Source) -> Input | None:
        if source.needs_features and not self.shapes.features:
            return None
        return Input(source.for_experts, source.count * (self.shapes.classes + 1), standardize=True)

    def combination(self, text: str) -> dict[str, Input]:
        """The inputs that `text`, such as "logits+features", names and the graph has."""
        found = {name.replace("structure", self.structure_kind): NAMED[name](self) for name in names_in(text)}
        return {name: each for name, each in found.items() if each is not None}


class ReleasedInputs(Inputs):
    """As they are, with a table of degrees that is never trained."""

    def logits(self) -> Input:
        return Input(raw_logits, self.shapes.classes)

    def features(self) -> Input | None:
        return (
            Input(node_features, self.shapes.features, self.feature_width) if self.shapes.features else None
        )

    def degree(self) -> Input:
        return Input(FrozenDegreeTable(self.shapes.max_degree, self.structure_width), self.structure_width)


def inputs_for(preset: str | None) -> type[Inputs]:
    return ReleasedInputs if calkit.is_released(preset) else Inputs


def _centralities(context: Context) -> Tensor:
    return context.of_whole_graph("centralities", lambda: context.graph.cached(centralities))


NAMED: dict[str, Callable[[Inputs], Input | None]] = {
    "logits": methodcaller("logits"),
    "features": methodcaller("features"),
    "structure": methodcaller("structure"),
    "degree": methodcaller("structure"),
    **{name: partial(Inputs.evidence, source=source) for name, source in SOURCES.items()},
}


def names_in(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split("+")))
    for name in set(names) - NAMED.keys():
        raise calkit.InputError(
            f"There is no input {name!r}.{calkit.suggest(name, NAMED)} Join any of {', '.join(NAMED)} with +."
        )
    return names
