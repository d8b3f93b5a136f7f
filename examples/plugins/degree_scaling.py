import torch

import calkit


class ByDegree(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch.graph.degree[:, None].log1p())


class DegreeScaling(calkit.NodeTemperature):
    """A temperature that depends on the node's degree."""

    lr: calkit.Positive = 0.02

    def network(self, shapes):
        return ByDegree(1, shapes.outputs)


@calkit.hookimpl
def calkit_calibrators():
    return {"degree_ts": DegreeScaling}
