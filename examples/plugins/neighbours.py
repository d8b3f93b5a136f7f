import torch

import calkit


class Neighbours(torch.nn.Linear):
    def __init__(self, shapes):
        super().__init__(shapes.classes, shapes.outputs)

    def forward(self, batch):
        return super().forward(batch.graph.averaging @ batch.context.logits)


@calkit.hookimpl
def calkit_experts():
    return {"neighbours": Neighbours}
