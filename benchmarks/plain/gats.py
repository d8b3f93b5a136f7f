"""GATS as its formula reads, with a calkit module's weights. All that is constant is computed ahead."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import leaky_relu, softplus

from benchmarks.inputs import Job


class DGLAttention:
    def __init__(self, job: Job) -> None:
        import dgl

        self.ops, self.graph = dgl.ops, dgl.graph(tuple(job.graph.edge_index.int()))
        self.graph.create_formats_()
        self.similarity = self.ops.u_dot_v(self.graph, job.logits, job.logits)

    def __call__(self, g: Tensor, messages: Tensor) -> Tensor:
        scores = leaky_relu(self.similarity / self.ops.u_mul_v(self.graph, g, g), 0.2)
        return self.ops.u_mul_e_sum(self.graph, messages, self.ops.edge_softmax(self.graph, scores))


class PyGAttention:
    def __init__(self, job: Job) -> None:
        from torch_geometric import utils

        self.utils, (self.sources, self.targets) = utils, job.graph.edge_index
        self.similarity = (job.logits[self.sources] * job.logits[self.targets]).sum(1)

    def __call__(self, g: Tensor, messages: Tensor) -> Tensor:
        pairs = g[:, 0].index_select(0, self.sources) * g[:, 0].index_select(0, self.targets)
        alpha = self.utils.softmax(leaky_relu(self.similarity / pairs, 0.2), self.targets, num_nodes=len(g))
        weighted = alpha[:, None] * messages.index_select(0, self.sources)
        return self.utils.scatter(weighted, self.targets, dim_size=len(g))


ATTENTIONS = {"DGL": DGLAttention, "PyG": PyGAttention}


class GATS(Module):
    def __init__(self, attention: DGLAttention | PyGAttention, job: Job, ours: Any) -> None:
        super().__init__()
        self.attention, self.logits = attention, job.logits
        for name, weight in ours.named_parameters():
            self.register_parameter(name, Parameter(weight.detach().clone()))
        low, high = job.logits.aminmax(dim=1, keepdim=True)
        self.sorted = ((job.logits - low) / (high - low)).sort(1).values
        confidence = job.logits.softmax(1).amax(1, keepdim=True)
        self.lead = confidence - job.graph.averaging @ confidence
        trained = torch.zeros_like(confidence).index_fill(0, job.split.train, 1)
        self.trained, self.reached = trained > 0, job.graph.adjacency @ trained > 0

    def forward(self) -> tuple[Tensor, float]:
        g = torch.where(self.trained, self.gains[0], torch.where(self.reached, self.gains[1], 1))
        attended = self.attention(g, g * (self.sorted @ self.theta))
        return self.logits / (
            self.base + softplus(self.omega * self.lead + attended).mean(1, keepdim=True)
        ), 0.0
