"""What a node's place in the graph says about it: degree, centrality and Node2Vec."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, logsigmoid, pad

import calkit
from calkit import Context, Graph

CENTRALITIES = 3
_DAMPING, _STEPS = 0.85, 30  # PageRank's usual value; 0.85 ** 30 is under 1%


@dataclass(frozen=True)
class DegreeSteps:
    """Whether the degree exceeds each bound. An embedding of this is a table of degree buckets in which
    neighbouring buckets share most of their weights, and an unseen degree falls in the nearest."""

    bounds: tuple[int, ...]

    def __call__(self, context: Context) -> Tensor:
        return (context.graph.degree[:, None] > context.logits.new_tensor(self.bounds)).float()


def degree_steps(max_degree: int) -> DegreeSteps:
    return DegreeSteps(tuple(2**power for power in range(1, max(math.ceil(math.log2(max_degree + 1)), 2))))


class FrozenDegreeTable(torch.nn.Module):
    """The released code's degree embedding: a random row for each degree, never trained."""

    table: Tensor

    def __init__(self, max_degree: int, width: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.randn(max_degree + 1, width))

    def forward(self, context: Context) -> Tensor:
        return self.table.index_select(0, context.graph.degree.clamp(max=len(self.table) - 1))


def centralities(graph: Graph) -> Tensor:
    """The logarithms of degree, PageRank and Katz centrality. Each takes time linear in the edges."""
    pagerank = katz = torch.ones(graph.num_nodes, 1, device=graph.device)
    walk = graph.adjacency.scaled(column_scale=1 / graph.out_degree.clamp(min=1))
    # The spectral radius is at most this, so Katz's series converges.
    radius = float((graph.adjacency @ graph.in_degree[:, None].float()).max().clamp(min=1).sqrt())
    for _ in range(_STEPS):
        pagerank = 1 - _DAMPING + _DAMPING * (walk @ pagerank)
        katz = 1 + _DAMPING / radius * (graph.adjacency @ katz)
    return torch.cat([1 + graph.in_degree[:, None], pagerank, katz], dim=1).log()


class Node2Vec(torch.nn.Module):
    """Skip-gram embeddings of plain random walks (p = q = 1). They mean nothing on another graph."""

    fingerprint: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("fingerprint", torch.zeros(16, dtype=torch.uint8))

    def adapt(self, context: Context) -> None:
        self.fingerprint[:] = torch.tensor(list(bytes.fromhex(context.graph.fingerprint)))

    def forward(self, context: Context) -> Tensor:
        return context.of_whole_graph(f"node2vec{self.width}", lambda: self._embeddings(context))

    def _embeddings(self, context: Context) -> Tensor:
        fitted = bytes(self.fingerprint.tolist())
        if any(fitted) and fitted.hex() != context.graph.fingerprint:
            raise calkit.InputError(
                "Node2Vec embeddings belong to the graph that was fitted. Fit again on this one."
            )
        return context.graph.cached(lambda graph: _skip_gram(graph, self.width), key=("node2vec", self.width))


def _skip_gram(graph: Graph, width: int, window: int = 5, steps: int = 100) -> Tensor:
    generator, host = torch.Generator().manual_seed(0), graph.to("cpu")
    table = torch.nn.ParameterList([0.1 * torch.randn(graph.num_nodes, width, generator=generator)])

    def loss() -> Tensor:
        near = _walks(host, window, generator)
        far = torch.randint(graph.num_nodes, near.shape, generator=generator)
        scores = (embedding(torch.cat([near, far], dim=1), table[0]) * table[0][:, None]).sum(2)
        return -(logsigmoid(scores[:, :window]) + logsigmoid(-scores[:, window:])).sum()

    calkit.descend(table, loss, lambda: torch.zeros(()), calkit.Schedule(steps, None, 0.03, restore=False))
    return table[0].detach().to(graph.device)


def _walks(graph: Graph, length: int, generator: torch.Generator) -> Tensor:
    """[N, length]: a walk from each node. It stays where there is no edge to follow."""
    if graph.weights is not None:
        return _weighted_walks(graph, length, generator)
    stops = [torch.arange(graph.num_nodes)]
    indices = graph.adjacency.indices if graph.num_edges else torch.zeros(1, dtype=torch.int32)
    for _ in range(length):
        choices = graph.in_degree[stops[-1]]
        picks = torch.randint(2**62, choices.shape, generator=generator) % choices.clamp(min=1)
        entries = (graph.adjacency.offsets[stops[-1]] + picks).clamp(max=len(indices) - 1)
        stops.append(torch.where(choices > 0, indices[entries], stops[-1]))
    return torch.stack(stops[1:], dim=1)


def _weighted_walks(graph: Graph, length: int, generator: torch.Generator) -> Tensor:
    matrix, stops = graph.adjacency, [torch.arange(graph.num_nodes)]
    totals = graph.cached(_running_chances)
    for _ in range(length):
        first, end = matrix.offsets[stops[-1]], matrix.offsets[stops[-1] + 1]
        draws = totals[first].lerp(totals[end], torch.rand(len(end), generator=generator, dtype=totals.dtype))
        entries = (torch.searchsorted(totals, draws, right=True).minimum(end) - 1).clamp(min=0)
        stops.append(torch.where(end > first, matrix.indices[entries], stops[-1]))
    return torch.stack(stops[1:], dim=1)


def _running_chances(graph: Graph) -> Tensor:
    return pad(graph.averaging.entry_values().double().cumsum(0), (1, 0))
