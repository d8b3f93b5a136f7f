"""Gates: which experts a node consults, and with what weights."""

from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Batch, Count, NonNegative, Shapes, Width, ops
from calkit_plugins.gets.inputs import inputs_for

Routing = tuple[Tensor, Tensor, Tensor]


class _LinearGate(torch.nn.Module):
    """Scores that are linear in u = [P x + c, z], and start at zero."""

    replayable, hops = True, 0

    def __init__(self, shapes: Shapes, columns: int, feature_width: int, preset: str | None) -> None:
        super().__init__()
        inputs = inputs_for(preset)(shapes, feature_width).combination("features+logits")
        self.layer = calkit.nn.InputLayer([list(inputs.values())], columns, zero=True)

    def scores(self, batch: Batch) -> Tensor:
        """At all nodes."""
        return batch.shared(self, lambda: ops.product_sum(self.layer(batch.context)))


class NoisyTopK(_LinearGate):
    """The k best experts by a noisy score, with a loss that balances their use over all nodes."""

    def __init__(
        self,
        shapes: Shapes,
        count: int,
        *,
        k: Count = 2,
        balance: NonNegative = 1.0,
        feature_width: Width = 16,
        preset: str | None = None,
    ) -> None:
        super().__init__(shapes, 2 * count, feature_width, preset)  # [W_g, W_n]
        self.count, self.k, self.balance = count, min(k, count), balance

    def forward(self, batch: Batch) -> Routing:
        scores = self.scores(batch)
        if not self.training:
            return *ops.route(batch.take(scores), self.k)[:2], scores.new_zeros(())
        indices, weights, usage = ops.route(scores, self.k, self.noise(scores))
        return indices, weights, self.balance * imbalance(usage)

    def noise(self, scores: Tensor) -> Tensor:
        return torch.randn(self.count, len(scores), device=scores.device)


def imbalance(usage: Tensor) -> Tensor:
    """CV^2(importance) + CV^2(load)."""
    variance, mean = torch.var_mean(usage, dim=1, correction=usage.shape[1] > 1)
    return (variance / (mean.square() + 1e-10)).sum()


class Softmax(_LinearGate):
    """All experts, weighted by the softmax of a linear score."""

    def __init__(
        self, shapes: Shapes, count: int, *, feature_width: Width = 16, preset: str | None = None
    ) -> None:
        super().__init__(shapes, count, feature_width, preset)

    def forward(self, batch: Batch) -> Routing:
        return _to_everyone(batch.take(self.scores(batch)).softmax(1))


class Uniform(torch.nn.Module):
    """All experts, with equal weights."""

    replayable = True

    def __init__(self, shapes: Shapes, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, batch: Batch) -> Routing:
        return _to_everyone(batch.logits.new_full((batch.size, self.count), 1 / self.count))


def _to_everyone(weights: Tensor) -> Routing:
    return (
        torch.arange(weights.shape[1], device=weights.device).expand_as(weights),
        weights,
        weights.new_zeros(()),
    )


class OutputTopK(torch.nn.Module):
    """The gate as the GETS paper writes it: noisy top-k on the experts' outputs, with no balance loss."""

    reads_outputs = True
    replayable = True

    def __init__(self, shapes: Shapes, count: int, *, k: Count = 2) -> None:
        super().__init__()
        self.k = min(k, count)
        self.weight = torch.nn.Parameter(torch.zeros(count * shapes.outputs, 2 * count))  # [W_g, W_n]

    def forward(self, batch: Batch, outputs: Tensor) -> Routing:
        noise = torch.randn(outputs.shape[1], batch.size, device=outputs.device) if self.training else None
        return *ops.route(outputs.flatten(1) @ self.weight, self.k, noise)[:2], outputs.new_zeros(())


@calkit.hookimpl
def calkit_gates() -> dict[str, Any]:
    return {"noisy_top_k": NoisyTopK, "softmax": Softmax, "uniform": Uniform, "paper": OutputTopK}
