import torch

import calkit
from calkit import nn


def log_pagerank(graph):
    walk = graph.adjacency.scaled(column_scale=1 / graph.out_degree.clamp(min=1))
    rank = torch.ones(graph.num_nodes, 1, device=graph.device)
    for _ in range(30):
        rank = 0.15 + 0.85 * (walk @ rank)
    return rank.log()


class PageRankGCN(torch.nn.Module):
    """Two graph convolutions on the logits and PageRank."""

    replayable = True

    def __init__(self, shapes, *, hidden: calkit.Count = 16, dropout: calkit.Rate = 0.5):
        super().__init__()
        self.first = nn.FirstHop([nn.logits_input(shapes), nn.graph_input(log_pagerank)], hidden)
        self.last = torch.nn.Linear(hidden, shapes.outputs)
        self.dropout = dropout

    def forward(self, batch):
        hidden = self.first(batch)
        return calkit.LastHop(hidden, self.last.weight.T, self.last.bias, relu=True, dropout=self.dropout)


@calkit.hookimpl
def calkit_experts():
    return {"pagerank_gcn": PageRankGCN}
