"""A graph with many triangles, pairs held out of it, and a weak scorer of those."""

from functools import cache
from types import SimpleNamespace

import torch

import calkit


@cache
def ring(seed=0, negatives="random", n=1500):
    """Nodes on a circle are joined if they lie close, and their features tell roughly where they are."""
    draws = torch.Generator().manual_seed(seed)
    first = torch.randint(n, (6 * n,), generator=draws)
    second = (first + torch.randint(1, 15, first.shape, generator=draws)) % n
    angle = torch.arange(n) * 2 * torch.pi / n
    features = torch.stack([angle.sin(), angle.cos()], 1) + torch.randn(n, 2, generator=draws)
    graph = calkit.Graph(torch.stack([first, second]), n, features, undirected=True)
    links = calkit.data.split_edges(graph, negatives, seed)
    scores = 3 * (links.labels + torch.randn(len(links.labels), generator=draws))
    _, calibration, test = links.partition
    return SimpleNamespace(whole=graph, scores=scores, calibration=calibration, test=test, **vars(links))


def fit(spec, data, graph=None, make=calkit.calibrator, **changes):
    arguments = {"calibration": data.calibration, "pairs": data.pairs} | changes
    return make(spec).fit(graph or data.graph, data.scores, data.labels, **arguments)


def with_edges(data, rows):
    """Its graph, with the edges of the positives among `rows` left in."""
    edges = torch.cat([data.graph.edge_index, data.pairs[:, rows[data.labels[rows] == 1]]], 1)
    return calkit.Graph(edges, features=data.graph.features, undirected=True)
