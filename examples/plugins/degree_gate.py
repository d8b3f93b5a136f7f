import torch

import calkit


class DegreeGate(torch.nn.Module):
    """Chooses the k best experts by a node's degree alone."""

    def __init__(self, shapes, count, *, k: calkit.Count = 2):
        super().__init__()
        self.scores = torch.nn.Linear(1, count)
        self.k = min(k, count)

    def forward(self, batch):
        degree = batch.take(batch.graph.in_degree)[:, None]
        weights, indices = self.scores(degree.log1p()).softmax(1).topk(self.k)
        return indices, weights, weights.new_zeros(())


@calkit.hookimpl
def calkit_gates():
    return {"by_degree": DegreeGate}
