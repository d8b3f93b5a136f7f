"""Training a classifier of whole graphs, in mini-batches."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit import collections
from calkit.calibration.model_calls import arguments_from
from calkit.classifiers.choice import graph_classifier
from calkit.classifiers.classifier import Classifier
from calkit.classifiers.loop import (
    EpochCallback,
    checked_logits,
    checked_split,
    new_model,
    schedule_of,
    trained,
)
from calkit.collections.graphset import GraphSet
from calkit.metrics import evaluate
from calkit.registry import Registry, registry_with
from calkit.utils.torch_state import seeded

BATCH, PREDICTION_BATCH = 64, 256


class PooledNetwork(Module):
    """`network(graphs)` is a row of logits per graph; `network(graphs, items)` has some, in rising order."""

    def forward(self, graphs: GraphSet, items: Any = None) -> Tensor:
        batches = collections.minibatches(graphs, items, size=PREDICTION_BATCH)
        return torch.cat([self.batch_logits(batch) for batch in batches])

    def batch_logits(self, batch: Any) -> Tensor:
        """The logits of one of `calkit.collections.minibatches`."""
        raise NotImplementedError


class _PyGPooled(PooledNetwork):
    """`model` takes `x`, `edge_index` and `batch`, or a `Batch` that has them. It sees no labels."""

    def __init__(self, model: Module, classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def batch_logits(self, batch: Any) -> Tensor:
        edges = batch.edge_index[:, batch.edge_index[0] != batch.edge_index[1]]
        data = type(batch)(x=batch.x, edge_index=edges, batch=batch.batch, ptr=batch.ptr)
        args, kwargs = arguments_from(data, self.model)
        return checked_logits(self.model(*args, **kwargs), batch.num_graphs, self.classes)


def fit_pooled(
    name: str,
    graphs: GraphSet,
    *,
    train: Any,
    validation: Any,
    loss: Module | None = None,
    protocol: str = "standard",
    epochs: int | None = None,
    seed: int = 0,
    on_epoch: EpochCallback | None = None,
    plugins: Registry | Iterable[Any] = (),
) -> PooledNetwork:
    """Train with Adam, and keep the epoch of best validation accuracy (multi-label: mean average precision).

    That choice does not look at calibration, so it favours no loss. `loss` is cross-entropy by default.
    """
    registry = registry_with(plugins)
    classifier = graph_classifier(registry, name, protocol)
    train, validation = checked_split(train, validation, len(graphs))
    device = graphs.offsets.device
    criterion = (registry.loss("nll", multilabel=graphs.task.multilabel) if loss is None else loss).to(device)
    with seeded(seed, device):
        model = untrained(classifier, graphs, train)
        return trained(
            model,
            lambda batch: criterion(model.batch_logits(batch), batch.y),
            lambda: torch.tensor(-_quality(model, graphs, validation), dtype=torch.float64),
            schedule_of(classifier, epochs, ties_improve=True),
            on_epoch,
            lambda: collections.minibatches(graphs, train, size=BATCH, shuffle=True),
        )


def untrained(classifier: Classifier, graphs: GraphSet, train: Tensor) -> PooledNetwork:
    features = graphs.graph.cached(collections.node_features)
    seen = features[graphs.cut(train.to(features.device))[0]]
    model = new_model(classifier, classifier.build_pooled(seen, graphs.classes)).to(features.device)
    if isinstance(model, PooledNetwork):
        return model
    network = _PyGPooled(model, graphs.classes).eval()
    with torch.no_grad():
        network(graphs, train[:BATCH])  # layers with -1 input channels make their weights in the first pass
    return network


def _quality(model: PooledNetwork, graphs: GraphSet, validation: Tensor) -> float:
    logits = model(graphs, validation)
    if not logits.isfinite().all():
        return math.nan
    score = "map" if graphs.task.multilabel else "accuracy"
    labels = graphs.labels[validation]
    # With no positive label to rank, every epoch ties and the last is kept.
    return evaluate(labels, logits=logits, multilabel=graphs.task.multilabel, metrics=score).get(score, 0.0)
