"""One run on one dataset: its seed, its split and its test sets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from calkit.experiment.config import NO_SHIFT, Config
from calkit.experiment.sources import Source
from calkit.graph import Graph
from calkit.ops.devices import resolve_device
from calkit.registry import Registry
from calkit.shifts import make_trial

Logits = dict[str, Tensor]
"""By test set; one that only chooses other items of the same data has no entry."""


class Test(NamedTuple):
    data: Any
    items: Tensor

    @property
    def graph(self) -> Graph | None:
        """What calibrators and scores get. In a set of graphs the items are not nodes, so there is none."""
        return None if self.data.task.rows == "graph" else self.data.graph

    @property
    def pairs(self) -> Tensor | None:
        return self.data.pairs if self.data.task.rows == "pair" else None


@dataclass
class Run:
    config: Config
    registry: Registry
    source: Source
    number: int

    def __post_init__(self) -> None:
        config, self.task = self.config, self.source.task
        self.seed, self.device = config.seed + self.number, resolve_device(config.device)
        original = self.source.data_of(self.seed)
        self.labels = original.labels
        self.data = original.to(self.device)
        chosen = self.source.split(config, self.number)
        self.split, shifted = make_trial(original, config.shifts, self.seed, chosen)
        self.tests = {NO_SHIFT: Test(self.data, self.split.test)}
        for shift, (data, items) in shifted.items():
            self.tests[shift] = Test(self.data if data is original else data.to(self.device), items)

    def seed_of(self, member: int) -> int:
        """An ensemble's later members get seeds that no other run uses."""
        return int(np.random.SeedSequence([self.seed, member]).generate_state(1)[0]) if member else self.seed

    @cached_property
    def known(self) -> Tensor:
        """The labels that fitting may see: those of the training and calibration items."""
        labels, seen = self.labels, torch.cat([self.split.train, self.split.calibration])
        return torch.full_like(labels, -1).index_copy_(0, seen, labels[seen])
