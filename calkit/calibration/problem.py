"""What a calibrator is fitted on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from calkit.calibration.state import two_classes
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.utils import checks


@dataclass(frozen=True)
class Problem:
    """`calibration` and `train` are sorted indices; `labels` is [N], and -1 at every other node.

    A solver may leave tensors with a row per epoch in `history`.
    """

    context: Context
    calibration: Tensor
    train: Tensor
    labels: Tensor
    history: dict[str, Tensor] = field(default_factory=dict)

    def batch(self, rows: Tensor | None = None) -> Batch:
        return Batch(self.context, rows)


def problems_of(
    graph: Graph | None, logits: Tensor, labels: Any, calibration: Any, train: Any, multilabel: bool
) -> list[Problem]:
    """The one problem of a multi-class task, or a two-class problem for each label."""
    (n, classes), device = logits.shape, logits.device
    calibration = checks.as_nodes(calibration, n, "calibration").to(device)
    if train is None:
        train = calibration[:0]
    else:
        train = checks.as_nodes(train, n, "train", allow_empty=True).to(device)
        checks.require_disjoint(calibration=calibration, train=train)
    known = torch.full((n, classes) if multilabel else (n,), -1, device=device)
    for nodes in filter(len, (calibration, train)):
        known.index_copy_(
            0, nodes, checks.as_labels(labels, nodes, n, classes, multilabel=multilabel).to(device)
        )
    if not multilabel:
        return [Problem(Context(graph, logits, train, known), calibration, train, known)]
    problems = []
    for label, column in enumerate(known.T):
        rows, taught = (nodes[column[nodes] >= 0] for nodes in (calibration, train))
        problems.append(Problem(Context(graph, two_classes(logits, label)), rows, taught, column))
    return problems
