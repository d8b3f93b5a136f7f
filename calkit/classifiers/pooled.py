"""The MaxEnt abstract's graph classifier: four GCN layers with tanh, max and mean pooling, a linear map."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calkit import api, collections, ops
from calkit.classifiers.loop import EpochCallback, checked_split, trained
from calkit.collections.graphset import GraphSet
from calkit.errors import InputError
from calkit.metrics import evaluate
from calkit.nn.training import Schedule
from calkit.utils.torch_state import seeded

POOLED_CLASSIFIERS = ("gcn",)
LAYERS, WIDTH, BATCH, EPOCHS = 4, 64, 64, 100
# The abstract's rate suits CelebA's 2,500 steps an epoch; a set of a thousand graphs stays untrained at it.
LEARNING_RATES = {"standard": 3e-3, "paper": 1e-4}
PREDICTION_BATCH = 256
_MAXIMUM = 2  # torch's number for that mode of embedding_bag


class _Tanh(torch.autograd.Function):
    """tanh as 2 sigmoid(2 x) - 1, because torch's CPU sigmoid is ten times faster than its tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = (2 * x).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


class PooledGCN(nn.Module):
    """`module(graphs)` is a row of logits per graph; `module(graphs, items)` has some, in rising order."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        shapes = pairwise([features, *[WIDTH] * LAYERS])
        self.weights = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(shape)) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(2 * WIDTH, classes)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def standardise(self, features: Tensor) -> None:
        """Centre and scale the columns that are not flags, since tanh saturates on large ones."""
        spread, centre = torch.std_mean(features, dim=0, correction=0)
        scaled = ((features != 0) & (features != 1)).any(dim=0)
        self.centre, self.spread = centre.where(scaled, 0), spread.where(scaled & (spread > 0), 1)

    def forward(self, graphs: GraphSet, items: Any = None) -> Tensor:
        batches = collections.minibatches(graphs, items, size=PREDICTION_BATCH)
        return torch.cat([self.batch_logits(batch) for batch in batches])

    def batch_logits(self, batch: Any) -> Tensor:
        """The logits of one of `calkit.collections.minibatches`."""
        if batch.x.shape[1] != len(self.centre):
            raise InputError(
                f"The graphs have {batch.x.shape[1]} features, but the model {len(self.centre)}."
            )
        hidden = (batch.x - self.centre) / self.spread
        for weight, bias in zip(self.weights, self.biases, strict=True):
            hidden = _Tanh.apply(ops.linear(ops.propagate(batch.normalized, hidden), weight, bias))
        # A graph's nodes are adjacent, so each is a "bag": twice as fast as PyG's scatter, and deterministic.
        nodes, starts = torch.arange(len(hidden), device=hidden.device), batch.ptr[:-1]
        # A maximum's own backward pass takes the columns one at a time, so only its places are used.
        *_, largest = torch.embedding_bag(hidden, nodes, starts, mode=_MAXIMUM)
        pooled = [hidden.gather(0, largest), functional.embedding_bag(nodes, hidden, starts, mode="mean")]
        return self.head(torch.cat(pooled, dim=1))


def fit_pooled(
    name: str,
    graphs: GraphSet,
    *,
    train: Any,
    validation: Any,
    loss: nn.Module | None = None,
    protocol: str = "standard",
    epochs: int | None = None,
    seed: int = 0,
    on_epoch: EpochCallback | None = None,
) -> PooledGCN:
    """Train with Adam, and keep the epoch of best validation accuracy (multi-label: mean average precision).

    That choice does not look at calibration, so it favours no loss. `loss` is cross-entropy by default.
    """
    _require_settings(name, protocol)
    train, validation = checked_split(train, validation, len(graphs))
    device = graphs.offsets.device
    criterion = (api.loss("nll", multilabel=graphs.task.multilabel) if loss is None else loss).to(device)
    schedule = Schedule(
        EPOCHS if epochs is None else epochs, None, LEARNING_RATES[protocol], ties_improve=True
    )
    with seeded(seed, device):
        model = _untrained(graphs, train, protocol).to(device)
        return trained(
            model,
            lambda batch: criterion(model.batch_logits(batch), batch.y),
            lambda: torch.tensor(-_quality(model, graphs, validation), dtype=torch.float64),
            schedule,
            on_epoch,
            lambda: collections.minibatches(graphs, train, size=BATCH, shuffle=True),
        )


def _require_settings(name: str, protocol: str) -> None:
    if name not in POOLED_CLASSIFIERS:
        raise InputError(f"The classifier {name!r} cannot classify whole graphs. Use 'gcn'.")
    if protocol not in LEARNING_RATES:
        raise InputError(f"protocol must be 'standard' or 'paper', but it is {protocol!r}.")


def _untrained(graphs: GraphSet, train: Tensor, protocol: str) -> PooledGCN:
    features = graphs.graph.cached(collections.node_features)
    model = PooledGCN(features.shape[1], graphs.classes)
    if protocol == "standard":
        model.standardise(features[graphs.cut(train.to(features.device))[0]])
    return model


def _quality(model: PooledGCN, graphs: GraphSet, validation: Tensor) -> float:
    logits = model(graphs, validation)
    if not logits.isfinite().all():
        return math.nan
    score = "map" if graphs.task.multilabel else "accuracy"
    labels = graphs.labels[validation]
    # With no positive label to rank, every epoch ties and the last is kept.
    return evaluate(labels, logits=logits, multilabel=graphs.task.multilabel, metrics=score).get(score, 0.0)
