"""The graphs and logits that the benchmark runs on."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

import calkit
from benchmarks.harness import Size
from calkit.classifiers import train_classifier
from calkit.data import Split, generate_dataset, load_dataset, random_split

PAPER_GRAPHS = calkit.PAPER_DATASETS[:7]
# Shapes that nothing was tuned on: nodes, edges, features, classes.
ODD_SHAPES = {
    "2 classes, 13 features": (30_000, 300_000, 13, 2),
    "170 classes, 77 features": (20_000, 400_000, 77, 170),
    "mostly hubs": (5_000, 5_000_000, 50, 11),
}
SHAPES = ODD_SHAPES | {
    "300,000 nodes": (300_000, 6_000_000, 64, 10),
    "100 classes": (500_000, 5_000_000, 64, 100),
}


def size_of(name: str) -> Size:
    return {"generated-reddit": "huge", "cora": "small", "citeseer": "small", "pubmed": "small"}.get(
        name, "large"
    )


def preset_for(name: str) -> str:
    dataset = {"generated-arxiv": "ogbn-arxiv", "generated-reddit": "reddit"}.get(name, name)
    return f"paper/{dataset if dataset in calkit.PAPER_DATASETS else 'cora'}"


@dataclass
class Job:
    graph: calkit.Graph
    logits: Tensor
    labels: Tensor
    split: Split

    @cached_property
    def dense_features(self) -> Tensor:
        features = self.graph.features
        return features.to_dense() if isinstance(features, calkit.Csr) else features

    def fit(self, model: calkit.Calibrator) -> calkit.Calibrator:
        """Fits on a copy of the graph that has nothing cached, so that set-up is paid for every time."""
        nodes = {"calibration": self.split.calibration, "train": self.split.train}
        return model.fit(self.fresh_graph(), self.logits, self.labels, **nodes)

    def fresh_graph(self) -> calkit.Graph:
        adjacency, features = (_uncached(part) for part in (self.graph.adjacency, self.graph.features))
        return calkit.Graph._of(adjacency, features)

    def to(self, device: str) -> "Job":
        tensors = (
            self.logits.to(device),
            self.labels.to(device),
            Split(*(part.to(device) for part in self.split)),
        )
        return Job(self.graph.to(device), *tensors)


def _uncached(part: Any) -> Any:
    return copy.copy(part) if isinstance(part, calkit.Csr) else part


@lru_cache(maxsize=1)
def job(name: str) -> Job:
    """The logits stand in for a classifier's: noisy labels, smoothed over the graph."""
    data = generate_dataset(*SHAPES[name]) if name in SHAPES else load_dataset(name)
    noise = torch.randn(len(data.labels), data.classes, generator=torch.Generator().manual_seed(0))
    hints = noise + 3 * torch.nn.functional.one_hot(data.labels, data.classes)
    return Job(
        data.graph, (hints + data.graph.averaging @ hints) / 2, data.labels, random_split(data.labels, 0)
    )


def with_gcn_logits(name: str) -> Job:
    data = job(name)
    sets = {"train": data.split.train, "validation": data.split.calibration}
    logits = train_classifier("gcn", data.graph, data.labels, data.logits.shape[1], **sets, dataset=name)
    return replace(data, logits=logits)
