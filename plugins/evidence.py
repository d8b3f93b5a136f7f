"""Evidence: the classifier's logits, weighed against the known labels and the predictions around each node."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import calkit
from calkit import Batch, Context, Problem, Shapes


def _sources(context: Context) -> Tensor:
    graph, known, probs = context.graph, context.known, context.logits.softmax(1)
    labels = (known[:, None] == torch.arange(probs.shape[1], device=known.device)).float()
    loops = graph.adjacency.rows_of_entries() == graph.adjacency.indices
    own = torch.zeros_like(known).index_fill_(0, graph.adjacency.indices[loops].long(), 1)
    near = graph.averaging @ probs
    counts = graph.adjacency @ labels - own[:, None] * labels
    return torch.stack([counts.log1p(), near, graph.averaging @ near], 2)


class Weighing(torch.nn.Module):
    temperature: Tensor
    weight: Tensor

    def __init__(self, has_graph: bool, rerank: bool) -> None:
        super().__init__()
        self.has_graph, self.rerank = has_graph, rerank
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("weight", torch.zeros(4))

    def forward(self, batch: Batch) -> Tensor:
        logits = batch.logits / self.temperature
        if not self.has_graph:
            return logits
        answer = logits.argmax(1, keepdim=True)
        out = logits + self.terms(batch) @ self.weight
        batch.details["confidence"] = out.softmax(1).gather(1, answer)[:, 0]
        return out if self.rerank else out.scatter(1, answer, out.amax(1, keepdim=True) + 1e-3)

    def terms(self, batch: Batch) -> Tensor:
        logits = (batch.logits / self.temperature).log_softmax(1)
        return torch.cat([logits[..., None], batch.take(batch.context.cached(_sources))], 2)


class Evidence(calkit.Calibrator):
    """Weighs the classifier's logits against the known labels of neighbours."""

    rerank: bool = False

    @property
    def keeps_predictions(self) -> bool:
        return not self.rerank

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return Weighing(shapes.max_degree > 0, self.rerank)

    def solve(self, module: Weighing, problem: Problem) -> None:
        module.temperature.copy_(self.delegate("ts", problem).temperature.detach())
        if not module.has_graph:
            return
        terms, labels = module.terms(problem.batch(problem.calibration)), problem.labels[problem.calibration]
        weight = torch.zeros_like(module.weight, requires_grad=True)

        def objective() -> Tensor:
            return (
                cross_entropy(terms[..., 0] + terms @ weight, labels, reduction="sum") + weight @ weight
            ) / len(labels)

        calkit.descend(
            torch.nn.ParameterList([weight := torch.nn.Parameter(weight)]),
            objective,
            objective,
            calkit.Schedule(200, 10, 0.05),
        )
        module.weight.copy_(weight.detach())


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"evidence": Evidence}
