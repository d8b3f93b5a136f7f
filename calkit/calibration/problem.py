"""What a calibrator is fitted on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.task import Task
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

    def with_logits(self, logits: Tensor) -> "Problem":
        """The calibration rows alone, with these [rows, K] logits and no graph."""
        rows = torch.arange(len(logits), device=logits.device)
        return Problem(Context(None, logits), rows, rows[:0], self.labels[self.calibration])


def problems_of(
    task: Task, graph: Graph | None, logits: Tensor, labels: Any, calibration: Any, train: Any
) -> list[Problem]:
    """The one problem of a multi-class task, or a two-class problem for each label."""
    (n, classes), device = logits.shape, logits.device
    calibration = checks.as_nodes(calibration, n, "calibration").to(device)
    if train is None:
        train = calibration[:0]
    else:
        train = checks.as_nodes(train, n, "train", allow_empty=True).to(device)
        checks.require_disjoint(calibration=calibration, train=train)
    rows = torch.cat([calibration, train])
    given = task.read_labels(labels, rows, n, classes).to(device)
    known = given.new_full((n, *given.shape[1:]), checks.UNKNOWN).index_copy_(0, rows, given)
    if not task.multilabel:
        return [Problem(Context(graph, logits, train, known), calibration, train, known)]
    return [
        Problem(Context(graph, part), calibration[y[calibration] >= 0], train[y[train] >= 0], y)
        for part, y in zip(task.split_logits(logits), known.T, strict=True)
    ]
