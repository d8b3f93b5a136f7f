"""GETS (Zhuang et al., ICLR 2025). The numbers are those of the paper's equations; z is a node's logits.

    E_m = conv(dropout(relu(conv(inputs_m))))      expert m, on logits, features and degree     (7)
    Q   = u W_g + noise * softplus(u W_n)          the gate's scores; there is noise in training (10)
    G   = softmax(top_k(Q))                        the gate's weights                            (9)
    t   = sum_m G_m E_m                            the mixture                                   (11)
    z'  = z * softplus(t)                          as released, with a t for each class
    z'  = z / T * softplus(t + c)                  by default, with one t; at t = 0 it is temperature scaling

The loss is the NLL of z' plus `balance` * (CV^2(importance) + CV^2(load)), which evens out the experts' use.
u is the node's features and logits, as released; with `gate=paper` it is the experts' outputs.
Experts and gates are plugins of their own, in experts.py and gates.py.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, Count, Depth, NonNegative, Positive, Rate, Shapes, Width
from calkit.nn import NodeScale, ReleasedScale
from calkit_plugins.gets.inputs import Structure, names_in
from calkit_plugins.gets.presets import PRESETS

SEVEN_COMBINATIONS = (
    *("logits", "features", "structure"),
    *("logits+features", "features+structure", "logits+structure", "logits+features+structure"),
)


class GatedScaling(torch.nn.Module):
    def __init__(self, mixture: calkit.Mixture, scale: torch.nn.Module) -> None:
        super().__init__()
        self.mixture, self.scale = mixture, scale
        self.replayable = mixture.replayable

    def forward(self, batch: Batch) -> Tensor:
        return self.scale(batch.logits, self.mixture(batch))


class GETS(calkit.NodeTemperature):
    """A temperature for each node, from a sparse mixture of graph experts.

    There is one built-in expert for each entry of `inputs`, and one more for each of `experts`.
    """

    inputs: tuple[str, ...] = SEVEN_COMBINATIONS
    experts: tuple[str, ...] = ()
    backbone: str = "gcn"
    layers: Depth = 2
    hidden: Width = 16
    dropout: Rate = 0.2
    feature_width: Width = 16
    structure: Structure = "degree"
    structure_width: Width = 16
    gate: str = "noisy_top_k"
    k: Count = 4
    balance: NonNegative = 1.0
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0001

    presets: ClassVar = PRESETS

    @property
    def keeps_predictions(self) -> bool:
        return not self.released

    def validate(self) -> None:
        super().validate()
        self.registry.prepare("gate", self.gate)
        for spec in (self.backbone, *self.experts):
            self.registry.prepare("expert", spec)
        for combination in self.inputs:
            names_in(combination)
        if not self.inputs and not self.experts:
            raise calkit.InputError("gets needs at least one entry in inputs or in experts.")

    def build(self, shapes: Shapes) -> torch.nn.Module:
        # The released code scales each class by itself, which can change a prediction.
        scale, outputs = (ReleasedScale(), shapes.classes) if self.released else (NodeScale(), 1)
        shapes = dataclasses.replace(shapes, outputs=outputs)
        shared = {"preset": self.preset, "feature_width": self.feature_width}
        own = ("inputs", "layers", "hidden", "dropout", "structure", "structure_width")
        stack = [(self.backbone, shared | {name: getattr(self, name) for name in own})] if self.inputs else []
        experts = [
            (spec, self.registry.create("expert", spec, shapes, offered=offered))
            for spec, offered in stack + [(spec, {}) for spec in self.experts]
        ]
        count = sum(getattr(module, "count", 1) for _, module in experts)
        routing = shared | {"k": self.k, "balance": self.balance}
        gate = self.registry.create("gate", self.gate, shapes, count, offered=routing)
        return GatedScaling(calkit.Mixture(experts, gate, outputs), scale)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        """States and gradients, propagated inputs, weights with Adam's copies, and cut edges."""
        graph, count = context.graph, len(self.inputs) + len(self.experts)
        states = count * self.hidden * (2 + 4 * abs(self.layers - 2))
        inputs = 3 * shapes.classes + 8 * self.structure_width
        propagated = shapes.features if isinstance(graph.features, Tensor) else 0
        weights = 5 * (count + 1) * shapes.features * max(self.feature_width, self.hidden)
        return 4.0 * (graph.num_nodes * (states + inputs + propagated) + weights + graph.num_edges / 2)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"gets": GETS}
