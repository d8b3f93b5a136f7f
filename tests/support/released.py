"""The 14-node example on which the authors' code was run."""

from types import SimpleNamespace

import torch

import calkit


def example(golden):
    given = golden("input")
    edges = torch.tensor(given["undirected_edges"]).T
    graph = calkit.Graph(edges, given["num_nodes"], torch.tensor(given["features"]), undirected=True)
    tensors = {name: torch.tensor(given[name]) for name in ("logits", "labels", "train", "calibration")}
    context = calkit.Context(graph, tensors["logits"], tensors["train"])
    return SimpleNamespace(graph=graph, context=context, shapes=calkit.Shapes.of(graph, 3), **tensors)


def assert_matches(actual, figures):
    torch.testing.assert_close(actual.detach(), torch.tensor(figures), rtol=1e-4, atol=2e-6)
