"""What a fitted rule remembers, and how that is saved."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from calkit.calibration.file_format import RULE, SavedRule
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.rules.candidates import Candidates, Certificate
from calkit.rules.holding_out import HeldOut, label_check

_THRESHOLDS = "thresholds."
_SAME_WITHIN = 1e-3  # of a mean log-probability: above what back ends differ by


@dataclass(frozen=True)
class RuleState:
    """The nodes' numbers belong to the graph with this `fingerprint`, which is None if there was no graph.

    `marks` tell whether the held-out nodes still have the predictions that the thresholds were set on.
    Their `labels`, and all nodes' `groups`, are saved only on request.
    """

    certificate: Certificate
    held: HeldOut
    marks: Tensor
    label_check: int
    fingerprint: str | None
    feature_fingerprint: str | None
    group_names: list[str]
    labels: Tensor | None
    groups: Tensor | None

    @classmethod
    def of(cls, certificate: Certificate, candidates: Candidates, held: HeldOut, labels: Tensor) -> Self:
        graph, marks = candidates.graph, marks_of(candidates, held.rows)
        edges, features = (None, None) if graph is None else (graph.fingerprint, graph.feature_fingerprint)
        names = list(candidates.group_names)
        return cls(
            certificate, held, marks, label_check(labels), edges, features, names, labels, candidates.groups
        )

    def has_same_edges(self, graph: Graph | None) -> bool:
        return graph is not None and graph.fingerprint == self.fingerprint

    def has_same_nodes(self, graph: Graph | None) -> bool:
        """Samples on one mesh share their edges, but not their features or labels."""
        if graph is None or not self.has_same_edges(graph):
            return False
        return self.feature_fingerprint is None or graph.feature_fingerprint in (
            None,
            self.feature_fingerprint,
        )

    def still_holds(self, candidates: Candidates) -> bool:
        if self.fingerprint is None:
            return True
        if not self.has_same_nodes(candidates.graph):
            return False
        return torch.allclose(marks_of(candidates, self.held.rows), self.marks, _SAME_WITHIN, _SAME_WITHIN)

    def stored(self, embed_labels: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its fields of a `SavedRule`, and its tensors."""
        names = ("label_check", "fingerprint", "feature_fingerprint", "group_names")
        fields = {name: getattr(self, name) for name in names} | vars(self.certificate)
        tensors = {_THRESHOLDS + name: values for name, values in fields.pop("thresholds").items()}
        tensors |= vars(self.held) | {"marks": self.marks}
        tensors |= {"labels": self.labels, "groups": self.groups} if embed_labels else {}
        return fields, {RULE + name: tensor for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def restored(cls, saved: SavedRule, tensors: dict[str, Tensor]) -> Self:
        own, thresholds = _under(RULE, tensors), _under(RULE + _THRESHOLDS, tensors)
        if lacking := {"rows", "hidden", "seen", "marks"} - own.keys():
            raise InputError(f"It is damaged: it lacks the tensor {RULE}{min(lacking)}.")
        return cls(
            Certificate(thresholds, saved.summary, saved.certified, saved.needed),
            HeldOut(own["rows"], own["hidden"], own["seen"]),
            own["marks"],
            saved.label_check,
            saved.fingerprint,
            saved.feature_fingerprint,
            saved.group_names,
            own.get("labels"),
            own.get("groups"),
        )

    def certificate_on(self, device: torch.device) -> Certificate:
        moved = {name: values.to(device) for name, values in self.certificate.thresholds.items()}
        return replace(self.certificate, thresholds=moved)


def marks_of(candidates: Candidates, rows: Tensor) -> Tensor:
    """[rows, 2]: a number that moves with any of a row's probabilities, and the row's group."""
    rows = rows.to(candidates.probs.device)
    mark = candidates.probs[rows].log().mean(1).float()
    groups = torch.zeros_like(mark) if candidates.groups is None else candidates.groups[rows].float()
    return torch.stack([mark, groups], dim=1).cpu()


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
