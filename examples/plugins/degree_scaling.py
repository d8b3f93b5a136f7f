import torch

import calkit


class DegreeTemperature(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(()))
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        degree = batch.take(batch.graph.in_degree)[:, None]
        return batch.logits / torch.exp(self.offset + self.slope * degree.log1p())


class DegreeScaling(calkit.IterativeCalibrator):
    """A temperature that is a power of the node's degree."""

    lr: calkit.Positive = 0.02

    needs_graph = True
    reads_features = False
    keeps_predictions = True

    def build(self, shapes):
        return DegreeTemperature()

    def start(self, module, problem):
        with torch.no_grad():
            module.offset.copy_(self.delegate("ts", problem).temperature.log())


@calkit.hookimpl
def calkit_calibrators():
    return {"degree_ts": DegreeScaling}
