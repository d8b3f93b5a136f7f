import torch

import calkit
from calkit import nn


def log_pagerank(graph):
    walk = graph.adjacency.scaled(column_scale=1 / graph.out_degree.clamp(min=1))
    rank = torch.ones(graph.num_nodes, 1, device=graph.device)
    for _ in range(30):
        rank = 0.15 + 0.85 * (walk @ rank)
    return rank.log()


def pagerank_gcn(shapes, *, hidden: calkit.Width = 16, dropout: calkit.Rate = 0.5):
    """Two graph convolutions on the logits and PageRank."""
    inputs = [nn.logits_input(shapes), nn.graph_input(log_pagerank)]
    return nn.GCNExpert(inputs, hidden, shapes.outputs, dropout)


@calkit.hookimpl
def calkit_experts():
    return {"pagerank_gcn": pagerank_gcn}
