"""Stands in for your project: accounts, the payments between them, and a GraphSAGE that looks for fraud."""

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import to_undirected

REGIONS = ("north", "south", "west")


def load_accounts(n=12_000):
    """About 4% are fraudulent. Those look a little different, and tend to pay one another."""
    torch.manual_seed(0)
    region = torch.randint(len(REGIONS), (n,))
    fraud = torch.rand(n) < torch.tensor([0.02, 0.03, 0.07])[region]
    x = torch.cat([torch.randn(n, 8) + 0.6 * fraud[:, None], torch.eye(len(REGIONS))[region]], dim=1)
    rings = fraud.nonzero()[:, 0][torch.randint(int(fraud.sum()), (2, n // 30))]
    edges = to_undirected(torch.cat([torch.randint(n, (2, 3 * n)), rings], dim=1))
    data = RandomNodeSplit(num_val=0.2, num_test=0.5)(Data(x, edges, y=fraud.long()))
    return data, [REGIONS[number] for number in region]


def train(data, epochs=40):
    """With a class weight, as is usual for a rare class. It makes the probabilities far too high."""
    model, y = GraphSAGE(data.num_features, 16, 2, 1), data.y[data.train_mask].float()
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - y).sum() / y.sum())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        optimizer.zero_grad()
        loss(model(data.x, data.edge_index)[data.train_mask, 0], y).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)
