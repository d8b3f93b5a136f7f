"""What a rule's author is given, and gives back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from calkit import spill
from calkit.calibration.prediction import Prediction
from calkit.errors import InputError, listing, suggest
from calkit.graph import Graph
from calkit.utils.caching import Caching

_DRAW_BITS = 24  # all that a float32 holds


@dataclass(eq=False)
class Candidates(Caching):
    """Every node, with its calibrated prediction. None of this depends on a held-out label.

    `candidates.cached(function)` computes something once. `groups` has each node's place in `group_names`.
    """

    prediction: Prediction
    graph: Graph | None
    classifier_logits: Tensor
    class_names: Sequence[str]
    groups: Tensor | None = None
    group_names: Sequence[str] = ()

    @property
    def multilabel(self) -> bool:
        return self.prediction.multilabel

    @property
    def probs(self) -> Tensor:
        """[N, K]."""
        return self.prediction.probs

    @cached_property
    def precise_probs(self) -> Tensor:
        """In float64, which keeps apart the confident nodes that float32 rounds to 1."""
        return self.prediction.task.probs(self.prediction.logits.double())

    @cached_property
    def answers(self) -> Tensor:
        """Each node's likeliest class, or its 0 or 1 for each label."""
        return self.prediction.task.answers(self.prediction.logits)

    @cached_property
    def confidence(self) -> Tensor:
        """[N] float64: the probability that a node's answer is right, in every label if it has several."""
        probs = self.precise_probs
        return probs.maximum(1 - probs).prod(1) if self.multilabel else probs.amax(1)

    @cached_property
    def draws(self) -> Tensor:
        """[N], uniform from 0 to 1. They are a hash of the logits, so a row gets its own in any batch."""
        bits = self.classifier_logits.float().cpu().contiguous().numpy().view(np.uint32)
        factors = np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64)
        hashes = np.concatenate([bits[rows] @ (factors | np.uint64(1)) for rows in spill.chunks(*bits.shape)])
        top = hashes >> np.uint64(64 - _DRAW_BITS)
        return torch.from_numpy(top.astype(np.float32) / 2**_DRAW_BITS).to(self.probs.device)

    def column(self, name: int | str) -> int:
        """The column of the class with this name or, failing that, with this number."""
        for names in self.class_names, list(map(str, range(len(self.class_names)))):
            if str(name) in names:
                return names.index(str(name))
        raise InputError(
            f"There is no class {name!r}.{suggest(str(name), self.class_names)} "
            f"The classes are {listing(self.class_names)}."
        )


@dataclass(frozen=True)
class Sample:
    """The held-out `rows`, and their `labels`: [rows], or [rows, L] with -1 where one is missing.

    `reference` are rows that look like them, and whose scores may guide a test without voiding it.
    `unlabelled` is how many nodes of the graph await a decision; without a graph there is no end to them.
    """

    rows: Tensor
    labels: Tensor
    reference: Tensor
    unlabelled: float = math.inf

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Certificate:
    """A rule's `thresholds`, and a `summary` of what they promise.

    If the labels could not certify that, `needed` is about how many held-out nodes would, or None if no
    number is in sight. The thresholds must then make the decision that is safe without any labels.
    """

    thresholds: dict[str, Tensor]
    summary: str
    certified: bool = True
    needed: int | None = None
