"""Stands in for your project: a generated citation graph, a PyG model and its training. No calkit here.

docs/own-model.md goes on from it.
"""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import stochastic_blockmodel_graph

TOPICS = ["algebra", "biology", "chemistry"]
PAPERS_PER_TOPIC = 400
FEATURES = 32


def load_data() -> Data:
    """Papers cite their own topic more often than others, and their features hint at it."""
    torch.manual_seed(0)
    y = torch.arange(len(TOPICS)).repeat_interleave(PAPERS_PER_TOPIC)
    chances = 0.002 + 0.006 * torch.eye(len(TOPICS))
    edge_index = stochastic_blockmodel_graph([PAPERS_PER_TOPIC] * len(TOPICS), chances)
    x = torch.randn(len(y), FEATURES) + 0.2 * torch.randn(len(TOPICS), FEATURES)[y]
    return RandomNodeSplit(num_val=0.2, num_test=0.6)(Data(x, edge_index, y=y))


def new_model() -> GCN:
    return GCN(FEATURES, 32, num_layers=2, out_channels=len(TOPICS), dropout=0.5)


def train(data: Data) -> GCN:
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(100):
        optimizer.zero_grad()
        logits: Tensor = model(data.x, data.edge_index)
        torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    return model
