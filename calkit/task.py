"""What a row of logits stands for, and how its labels look."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from calkit.errors import InputError
from calkit.utils import checks

Rows = Literal["node", "graph", "pair"]


@dataclass(frozen=True)
class Task:
    """Each row is a node, a pair of nodes or a graph, and has one of K classes, unless it is `MultiLabel`."""

    rows: Rows = "node"

    multilabel: ClassVar[bool] = False
    columns: ClassVar[str] = "classes"  # what messages call the columns of the logits
    fewest_columns: ClassVar[int] = 2

    @staticmethod
    def of(multilabel: bool, rows: Rows = "node") -> "Task":
        return MultiLabel(rows) if multilabel else Task(rows)

    @property
    def name(self) -> str:
        """As a calibrator's `tasks` lists it."""
        return self.rows

    @property
    def names(self) -> list[str]:
        """All that a calibrator's `tasks` must list."""
        return [self.name, "pair"] if self.rows == "pair" else [self.name]

    def read_logits(self, logits: Any) -> Tensor:
        return self._as_logits(self.merged(logits, "logits"))

    def read_probs(self, probs: Any) -> Tensor:
        return self._as_probs(self.merged(probs, "probs"))

    def merged(self, scores: Any, role: str) -> Tensor:
        """An ensemble's [members, N, K] "logits" or "probs" become those of its mean probability."""
        if isinstance(scores, list | tuple) and scores and all(isinstance(s, Tensor) for s in scores):
            if len({member.shape for member in scores}) > 1:
                raise InputError(f"The members' {role} differ in shape.")
            scores = torch.stack(list(scores))
        stack = checks.as_tensor(scores, role)
        if stack.ndim != 3 or not len(stack):
            return stack
        if role == "probs":
            return reduce(torch.add, map(self._as_probs, stack)) / len(stack)
        return self._mean_logits(torch.stack([self._as_logits(member) for member in stack]))

    def _as_logits(self, logits: Tensor) -> Tensor:
        return checks.as_logits(logits)

    def _as_probs(self, probs: Tensor) -> Tensor:
        return checks.as_probs(probs)

    def _mean_logits(self, members: Tensor) -> Tensor:
        """In log space, where a tiny probability does not round to 0."""
        return members.log_softmax(2).logsumexp(0) - math.log(len(members))

    def read_scores(self, logits: Any, probs: Any) -> Tensor:
        """Logits, from whichever of the two was given."""
        checks.require_one_of(logits, probs)
        if probs is None:
            return checks.near_zero(self.read_logits(logits))
        return checks.floored_log(self.read_probs(probs))

    def read_labels(self, labels: Any, rows: Tensor | None, n: int, columns: int) -> Tensor:
        """The labels of `rows` (of all n if None). No other label is read."""
        return checks.as_labels(labels, rows, n, columns)

    def probs(self, logits: Tensor) -> Tensor:
        """None of them is 0."""
        return logits.softmax(1).clamp_(min=torch.finfo(logits.dtype).tiny)

    def answers(self, logits: Tensor) -> Tensor:
        # NumPy's is vectorised, and torch's is not on a CPU.
        return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)

    def class_shares(self, labels: Tensor, columns: int) -> Tensor:
        """Each column's frequency among the labels that are known."""
        known = labels[labels >= 0]
        return torch.bincount(known, minlength=columns).double() / max(len(known), 1)

    def part_sizes(self, columns: int) -> list[int]:
        """A calibrator is fitted to parts with one class per row. These are their numbers of classes."""
        return [columns]

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [logits]

    def join(self, outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The parts' calibrated "logits" and other details, as those of the whole."""
        return outputs[0]


class MultiLabel(Task):
    """Each column is a yes-or-no label of its own. Labels are [N, L], with 0, 1 and -1 (missing)."""

    multilabel, columns, fewest_columns = True, "labels", 1

    @property
    def name(self) -> str:
        return "multilabel"

    def _as_logits(self, logits: Tensor) -> Tensor:
        return checks.as_log_odds(logits)

    def _as_probs(self, probs: Tensor) -> Tensor:
        return checks.as_fractions(probs)[0]

    def _mean_logits(self, members: Tensor) -> Tensor:
        return logsigmoid(members).logsumexp(0) - logsigmoid(-members).logsumexp(0)

    def read_scores(self, logits: Any, probs: Any) -> Tensor:
        checks.require_one_of(logits, probs)
        if probs is None:
            return self.read_logits(logits)
        table = self.read_probs(probs)
        # 1 - p is rounded more coarsely than p, so its floor is a fraction of that rounding.
        return checks.floored_log(table) - (1 - table).clamp(min=torch.finfo(table.dtype).eps / 4).log()

    def read_labels(self, labels: Any, rows: Tensor | None, n: int, columns: int) -> Tensor:
        return checks.as_label_table(labels, rows, n, columns)

    def probs(self, logits: Tensor) -> Tensor:
        limits = torch.finfo(logits.dtype)
        return logits.sigmoid().clamp_(limits.tiny, 1 - limits.eps / 2)

    def answers(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def class_shares(self, labels: Tensor, columns: int) -> Tensor:
        return (labels > 0).sum(0) / (labels >= 0).sum(0).clamp(min=1).double()

    def part_sizes(self, columns: int) -> list[int]:
        return [2] * columns

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        return [pad(column[:, None], (1, 0)) for column in logits.T]

    def join(self, outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {"logits": torch.stack([each["logits"].diff()[:, 0] for each in outputs], dim=1)}
