"""An epoch of the pooled GCN, against the same network on PyG's loader, layers and pooling."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_max_pool, global_mean_pool

import calkit
from benchmarks.harness import Case, Contest
from calkit.classifiers.pooled import BATCH
from calkit.collections import GraphSet, load_collection, minibatches, node_features
from calkit_plugins.classifiers.pooled import PooledGCN


class PlainPooled(torch.nn.Module):
    """Starts from the weights of `ours`, and takes the edge weights ready made."""

    def __init__(self, ours: PooledGCN) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(GCNConv(*weight.shape, normalize=False) for weight in ours.weights)
        for layer, weight in zip(self.layers, ours.weights, strict=True):
            layer.load_state_dict({"lin.weight": weight.T, "bias": layer.bias})
        self.head = torch.nn.Linear(ours.head.in_features, ours.head.out_features)
        self.head.load_state_dict(ours.head.state_dict())

    def batch_logits(self, batch: Any) -> Tensor:
        hidden = batch.x
        for layer in self.layers:
            hidden = layer(hidden, batch.edge_index, batch.edge_weight).tanh()
        pooled = [pool(hidden, batch.batch, len(batch.y)) for pool in (global_max_pool, global_mean_pool)]
        return self.head(torch.cat(pooled, dim=1))


def _as_pyg(graphs: GraphSet) -> list[Data]:
    return [
        Data(one.x, one.edge_index, y=one.y, edge_weight=one.normalized.entry_values())
        for one in minibatches(graphs, size=1)
    ]


def _epoch(model: Any, batches: Any, loss: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
    values = []
    for batch in batches():
        optimizer.zero_grad()
        value = loss(model.batch_logits(batch), batch.y)
        value.backward()
        optimizer.step()
        values.append(value.detach())
    return torch.stack(values).mean()


def _contest(name: str) -> Contest:
    graphs = load_collection(name)
    torch.manual_seed(0)
    ours = PooledGCN(node_features(graphs.graph).shape[1], graphs.classes)
    loss, loader = calkit.loss("nll", multilabel=graphs.multilabel), DataLoader(_as_pyg(graphs), BATCH)
    sides = (ours, partial(minibatches, graphs, size=BATCH)), (PlainPooled(ours), loader.__iter__)
    own, plain = (
        partial(_epoch, model, batches, loss, torch.optim.Adam(model.parameters(), lr=1e-4, fused=True))
        for model, batches in sides
    )
    return Contest(own, {"PyG": plain})


def cases() -> Iterator[Case]:
    for name in ("digits", "PROTEINS", "tox21"):
        yield Case("pooled GCN epoch", name, partial(_contest, name), target=2)
