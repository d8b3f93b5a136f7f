"""CaGCN (Wang et al., NeurIPS 2021): z' = z * softplus(t), where t is a two-layer GCN on the logits."""

from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit import NonNegative, Rate, Shapes, Width


class CaGCN(calkit.NodeTemperature):
    """A temperature for each node, from a graph convolutional network on the logits.

    `margin` weighs the original paper's regulariser, for which it used 0.5.
    """

    hidden: Width = 16
    dropout: Rate = 0.5
    margin: NonNegative = 0.0
    weight_decay: NonNegative = 0.0001

    reads_features: ClassVar[bool] = False
    presets: ClassVar = calkit.paper_presets(weight_decay=0.0)

    def network(self, shapes: Shapes) -> torch.nn.Module:
        options = {"hidden": self.hidden, "dropout": self.dropout, "preset": self.preset}
        return self.registry.create("expert", "gcn", shapes, offered=options)

    def regulariser(self, logits: Tensor, labels: Tensor) -> Tensor | None:
        """Rewards a wide gap between the top two probabilities on right answers, a narrow one on wrong."""
        if not self.margin:
            return None
        top, classes = logits.softmax(1).topk(2)
        gap = top[:, 0] - top[:, 1]
        return self.margin * torch.where(classes[:, 0] == labels, 1 - gap, gap).mean()


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"cagcn": CaGCN}
