"""GATS as its formula reads, with the weights of a calkit module so that outputs can be compared."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import leaky_relu, softplus

from benchmarks.harness import Timed
from benchmarks.plain import training
from benchmarks.plain.libraries import Deferred

if TYPE_CHECKING:
    import calkit
    from benchmarks.inputs import Job


class DGLEdges:
    def __init__(self, edge_index: Tensor) -> None:
        import dgl

        self.ops, self.graph = dgl.ops, dgl.graph(tuple(edge_index))
        self.graph.create_formats_()

    def dot(self, x: Tensor) -> Tensor:
        return self.ops.u_dot_v(self.graph, x, x)

    def mean(self, x: Tensor) -> Tensor:
        return self.ops.copy_u_mean(self.graph, x)

    def attend(self, scores: Tensor, x: Tensor) -> Tensor:
        return self.ops.u_mul_e_sum(self.graph, x, self.ops.edge_softmax(self.graph, scores))


class PyGEdges:
    def __init__(self, graph: calkit.Graph) -> None:
        from torch_geometric import utils

        self.utils, (self.sources, self.targets) = utils, graph.edge_index

    def dot(self, x: Tensor) -> Tensor:
        return (x.index_select(0, self.sources) * x.index_select(0, self.targets)).sum(1)

    def mean(self, x: Tensor) -> Tensor:
        return self.utils.scatter(x[:, 0].index_select(0, self.sources), self.targets, 0, len(x), "mean")[
            :, None
        ]

    def attend(self, scores: Tensor, x: Tensor) -> Tensor:
        alpha = self.utils.softmax(scores, self.targets, num_nodes=len(x))
        return self.utils.scatter(alpha[:, None] * x.index_select(0, self.sources), self.targets, 0, len(x))


EDGES = {"DGL": lambda graph: Deferred(DGLEdges, graph.edge_index.int()), "PyG": PyGEdges}


class GATS(Module):
    """`tuned` borrows an idea of calkit's: what depends on the logits alone is computed just once."""

    def __init__(self, edges: DGLEdges | PyGEdges, job: Job, start: dict[str, Tensor], tuned: bool) -> None:
        super().__init__()
        self.edges, self.logits = edges, job.logits
        for name, weight in start.items():
            self.register_parameter(name, Parameter(weight.detach().clone()))
        trained = torch.zeros(len(job.logits), 1).index_fill(0, job.split[0], 1)
        self.trained, self.reached = trained > 0, edges.mean(trained) > 0
        self.inputs = cache(self._inputs) if tuned else self._inputs

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        low, high = self.logits.aminmax(dim=1, keepdim=True)
        confidence = self.logits.softmax(1).amax(1, keepdim=True)
        rising = ((self.logits - low) / (high - low)).sort(1).values
        return rising, confidence - self.edges.mean(confidence), self.edges.dot(self.logits)

    def forward(self) -> tuple[Tensor, float]:
        rising, lead, similarity = self.inputs()
        g = torch.where(self.trained, self.gains[0], torch.where(self.reached, self.gains[1], 1))
        attended = self.edges.attend(
            leaky_relu(similarity / self.edges.dot(g), 0.2), g * (rising @ self.theta)
        )
        return self.logits / (self.base + softplus(self.omega * lead + attended).mean(1, keepdim=True)), 0.0


def whole_fit(
    edges: DGLEdges | PyGEdges, job: Job, start: dict[str, Tensor], tuned: bool, epochs: int
) -> Timed:
    model = GATS(edges, job, start, tuned)
    seconds = sum(training.fit(model, job, epochs, lr=0.01, weight_decay=0.0))
    return Timed(seconds, training.probs(model))
