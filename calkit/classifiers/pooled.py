"""The MaxEnt abstract's graph classifier: four GCN layers with tanh, max and mean pooling, a linear map."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calkit import api, collections, ops
from calkit.collections.graphset import GraphSet
from calkit.errors import InputError
from calkit.metrics import evaluate
from calkit.utils.checks import as_nodes, require_disjoint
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
    on_epoch: Callable[[int, PooledGCN], None] | None = None,
) -> PooledGCN:
    """Train with Adam, and keep the epoch of best validation accuracy (multi-label: mean average precision).

    That choice does not look at calibration, so it favours no loss. `loss` is cross-entropy by default.
    """
    _require_settings(name, protocol, epochs)
    train, validation = as_nodes(train, len(graphs), "train"), as_nodes(validation, len(graphs), "validation")
    require_disjoint(train=train, validation=validation)
    device = graphs.offsets.device
    loss = (api.loss("nll", multilabel=graphs.multilabel) if loss is None else loss).to(device)
    with seeded(seed, device):
        model = _untrained(graphs, train, protocol).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATES[protocol], fused=True)
        best, kept = -math.inf, {}
        for epoch in range(EPOCHS if epochs is None else epochs):
            _train_epoch(model, graphs, train, loss, optimizer)
            if (quality := _quality(model, graphs, validation)) >= best:
                best, kept = quality, copy.deepcopy(model.state_dict())
            if on_epoch is not None:
                on_epoch(epoch, model)
    model.load_state_dict(kept)
    return model.eval().requires_grad_(False)


def _require_settings(name: str, protocol: str, epochs: int | None) -> None:
    if name not in POOLED_CLASSIFIERS:
        raise InputError(f"The classifier {name!r} cannot classify whole graphs. Use 'gcn'.")
    if protocol not in LEARNING_RATES:
        raise InputError(f"protocol must be 'standard' or 'paper', but it is {protocol!r}.")
    if epochs is not None and epochs < 1:
        raise InputError(f"epochs must be at least 1, but it is {epochs}.")


def _untrained(graphs: GraphSet, train: Tensor, protocol: str) -> PooledGCN:
    features = graphs.graph.cached(collections.node_features)
    model = PooledGCN(features.shape[1], graphs.classes)
    if protocol == "standard":
        model.standardise(features[graphs.cut(train.to(features.device))[0]])
    return model


@torch.enable_grad()
def _train_epoch(
    model: PooledGCN, graphs: GraphSet, train: Tensor, loss: nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    for batch in collections.minibatches(graphs, train, size=BATCH, shuffle=True):
        optimizer.zero_grad()
        loss(model.batch_logits(batch), batch.y).backward()
        optimizer.step()


@torch.no_grad()
def _quality(model: PooledGCN, graphs: GraphSet, validation: Tensor) -> float:
    logits = model(graphs, validation)
    if not logits.isfinite().all():
        raise InputError("Training diverged: the classifier's logits are not finite. Check the loss.")
    score = "map" if graphs.multilabel else "accuracy"
    labels = graphs.labels[validation]
    # With no positive label to rank, every epoch ties and the last is kept.
    return evaluate(labels, logits=logits, multilabel=graphs.multilabel, metrics=score).get(score, 0.0)
