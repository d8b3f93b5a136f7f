"""GETS (Zhuang et al., ICLR 2025): z' = z * softplus(sum_m G_m E_m), for experts E and a sparse gate G."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, Count, NonNegative, Positive, Rate, Shapes
from calkit_plugins.gets.inputs import Structure, names_in
from calkit_plugins.sources.scaling import Depth, FromTemperature, NodeScale, Width

SEVEN_COMBINATIONS = (
    *("logits", "features", "structure"),
    *("logits+features", "features+structure", "logits+structure", "logits+features+structure"),
)
_SETTINGS = ("lr", "weight_decay", "hidden", "dropout", "k", "feature_width", "structure_width", "balance")
_RELEASED = {
    "cora": (0.001, 0, 16, 0.5, 2, 16, 16, 1),
    "citeseer": (0.1, 0.01, 16, 0.2, 2, 32, 64, 1),
    "pubmed": (0.1, 0, 16, 0.8, 1, 64, 64, 1),
    "photo": (0.1, 0.001, 32, 0.8, 2, 64, 32, 0.1),
    "computers": (0.1, 0, 16, 0.8, 2, 64, 16, 1),
    "cs": (0.1, 0, 16, 0.8, 1, 64, 32, 1),
    "physics": (0.1, 0.001, 16, 0.2, 1, 64, 64, 1),
    "cora-full": (0.1, 0, 16, 0.8, 1, 64, 16, 1),
    "ogbn-arxiv": (0.1, 0.01, 16, 0.2, 2, 64, 64, 1),
    "reddit": (0.01, 0.001, 64, 0.8, 2, 64, 32, 1),
}


class GatedScaling(torch.nn.Module):
    def __init__(self, mixture: calkit.Mixture, released: bool) -> None:
        super().__init__()
        self.mixture, self.scale = mixture, NodeScale(released)
        self.replayable = mixture.replayable

    def forward(self, batch: Batch) -> Tensor:
        return self.scale(batch.logits, self.mixture(batch))


class GETS(FromTemperature):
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

    presets: ClassVar = {
        f"paper/{dataset}": dict(zip(_SETTINGS, values, strict=True)) for dataset, values in _RELEASED.items()
    }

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
        shapes = dataclasses.replace(shapes, outputs=shapes.classes if self.released else 1)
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
        return GatedScaling(calkit.Mixture(experts, gate, shapes.outputs), self.released)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        graph, count = context.graph, len(self.inputs) + len(self.experts)
        states = count * self.hidden * (2 + 4 * abs(self.layers - 2))
        inputs = 3 * shapes.classes + 8 * self.structure_width
        propagated = shapes.features if isinstance(graph.features, Tensor) else 0
        weights = 5 * (count + 1) * shapes.features * max(self.feature_width, self.hidden)
        return 4.0 * (graph.num_nodes * (states + inputs + propagated) + weights + graph.num_edges / 2)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"gets": GETS}
