"""GETS (Zhuang et al., ICLR 2025). The numbers are those of the paper's equations; z is a node's logits.

    E_m = conv(dropout(relu(conv(inputs_m))))      expert m, on logits, features and degree     (7)
    Q   = u W_g + noise * softplus(u W_n)          the gate's scores; there is noise in training (10)
    G   = softmax(top_k(Q))                        the gate's weights                            (9)
    t   = sum_m G_m E_m                            the mixture                                   (11)
    z'  = z * softplus(t)                          as released, with a t for each class
    z'  = z / T * exp(b + sum_s w_s x_s) * softplus(a t + c)                   by default, with one t

By default T is that of temperature scaling, and softplus(c) = 1. Each shared expert w_s x_s is linear in a
signal x_s (signals.py), and every node uses them all. They are solved first (log_linear.py). The mixture then
learns what they left, and cross-validation sets its share a, from 0 to 1. On a graph whose edges or features
do not go with its logits, the exponent and t fade to 0, which is temperature scaling.

The loss is the NLL of z' plus `balance` * (CV^2(importance) + CV^2(load)), which evens out the experts' use.
By default `balance` is 0, so that the gate is free to turn away from an expert that does not help.
u is the node's features and logits, as released; with `gate=paper` it is the experts' outputs.
Experts and gates are plugins of their own, in experts.py and gates.py.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, Count, Depth, NonNegative, Positive, Problem, Rate, Shapes, Width
from calkit.nn import NodeScale, ReleasedScale
from calkit_plugins.gets.inputs import Structure, names_in
from calkit_plugins.gets.log_linear import SharedExperts
from calkit_plugins.gets.presets import PRESETS, SEVEN_COMBINATIONS
from calkit_plugins.gets.signals import SIGNALS

DEFAULT_INPUTS = (*SIGNALS, "logits", "structure", "logits+structure")


class GatedScaling(torch.nn.Module):
    def __init__(
        self, mixture: calkit.Mixture | None, scale: torch.nn.Module, shared: SharedExperts | None
    ) -> None:
        super().__init__()
        self.mixture, self.shared = mixture, shared
        self.scale: Any = scale
        self.replayable = mixture is None or mixture.replayable
        self.skips_unused_experts = False

    @property
    def hops(self) -> int | None:
        gated = 0 if self.mixture is None else self.mixture.hops
        return gated if gated is None or self.shared is None else max(gated, self.shared.hops)

    def forward(self, batch: Batch) -> Tensor:
        t = self._mixed(batch)
        if self.shared is None:
            return self.scale(batch.logits, t)
        logits, trust = self.shared(batch, self.scale.temperature)
        return self.scale(logits, trust * t)

    def _mixed(self, batch: Batch) -> Tensor:
        if self.mixture is not None:
            if self.training or not (batch.once and self.skips_unused_experts) or self.scale.trained:
                return self.mixture(batch)
            self.mixture.route_only(batch)  # its share is 0
        return batch.logits.new_zeros(())


class GETS(calkit.NodeTemperature):
    """A temperature for each node, from a sparse mixture of graph experts.

    There is one built-in expert for each entry of `inputs`, and one more for each of `experts`. An entry that
    names a signal is a shared expert; all the others are under the gate.
    """

    inputs: tuple[str, ...] = DEFAULT_INPUTS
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
    balance: NonNegative = 0.0
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0001

    presets: ClassVar = PRESETS

    @property
    def keeps_predictions(self) -> bool:
        return not self.released

    @property
    def _gated_inputs(self) -> tuple[str, ...]:
        return tuple(entry for entry in self.inputs if entry not in SIGNALS)

    def validate(self) -> None:
        super().validate()
        if self.released and tuple(self.inputs) == DEFAULT_INPUTS:
            self.inputs = SEVEN_COMBINATIONS  # also for a paper preset that a subclass or a function sets
        self.registry.prepare("gate", self.gate)
        for spec in (self.backbone, *self.experts):
            self.registry.prepare("expert", spec)
        for combination in self._gated_inputs:
            names_in(combination)
        if self.released and self._gated_inputs != tuple(self.inputs):
            raise calkit.InputError(f"Under a paper preset, inputs cannot have {', '.join(SIGNALS)}.")
        if not self.inputs and not self.experts:
            raise calkit.InputError("gets needs at least one entry in inputs or in experts.")

    def build(self, shapes: Shapes) -> torch.nn.Module:
        # The released code scales each class by itself, which can change a prediction.
        scale, outputs = (ReleasedScale(), shapes.classes) if self.released else (NodeScale(), 1)
        signals = [name for name in SIGNALS if name in self.inputs]
        shared = SharedExperts(signals, shapes) if signals else None
        module = GatedScaling(self._mixture(dataclasses.replace(shapes, outputs=outputs)), scale, shared)
        # Other experts may fill in details, and Node2Vec refuses another graph, even where their share is 0.
        is_usual = not self.experts and (self.backbone, self.structure) == ("gcn", "degree")
        module.skips_unused_experts = is_usual and not self.released
        return module

    def _mixture(self, shapes: Shapes) -> calkit.Mixture | None:
        common = {"preset": self.preset, "feature_width": self.feature_width}
        own = ("layers", "hidden", "dropout", "structure", "structure_width")
        backbone = common | {"inputs": self._gated_inputs} | {name: getattr(self, name) for name in own}
        stack = [(self.backbone, backbone)] if self._gated_inputs else []
        experts = [
            (spec, self.registry.create("expert", spec, shapes, offered=offered))
            for spec, offered in stack + [(spec, {}) for spec in self.experts]
        ]
        if not experts:
            return None
        count = sum(getattr(module, "count", 1) for _, module in experts)
        routing = common | {"k": self.k, "balance": self.balance}
        gate = self.registry.create("gate", self.gate, shapes, count, offered=routing)
        return calkit.Mixture(experts, gate, shapes.outputs)

    def start(self, module: Any, problem: Problem) -> dict[str, float] | None:
        super().start(module, problem)
        return module.shared and module.shared.fit(problem.without_copies(), module.scale.temperature)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        """States and gradients, propagated inputs, weights with Adam's copies, and cut edges."""
        graph, count = context.graph, len(self._gated_inputs) + len(self.experts)
        states = count * self.hidden * (2 + 4 * abs(self.layers - 2))
        inputs = 3 * shapes.classes + 8 * self.structure_width
        propagated = shapes.features if isinstance(graph.features, Tensor) else 0
        first = (count + 1) * shapes.features * max(self.feature_width, self.hidden)
        copies = 5 if self.released else 17  # five in each of three folds, the start, and the result
        weights = copies * (first + count * max(self.layers - 2, 0) * self.hidden**2)
        inputs += 6 * shapes.classes * (len(self._gated_inputs) < len(self.inputs))  # for the signals
        return 4.0 * (graph.num_nodes * (states + inputs + propagated) + weights + graph.num_edges / 2)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"gets": GETS}
