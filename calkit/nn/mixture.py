"""Experts under a gate. It knows no expert and no gate, only what each may return."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from calkit.errors import PluginError
from calkit.nn.batch import Batch
from calkit.ops import activate, gated_aggregate
from calkit.ops.aggregation import expert_shares, mix
from calkit.ops.csr import Csr
from calkit.ops.replay import is_replayable


@dataclass
class LastHop:
    """An expert's last graph convolution, left undone: matrix @ dropout(relu(hidden)) @ weight + bias.

    The mixture does it in the fused kernel, for only the rows that chose the expert. `hidden` has a row for
    each node, or for each of `batch.sources`. `weight` is [width, outputs] and `bias` [outputs]; a module
    that stacks `count` experts puts a leading axis on both, and their columns side by side in `hidden`.
    `dropout` acts in training only, and `matrix` is `graph.normalized` unless given.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    relu: bool = False
    dropout: float = 0.0
    matrix: Csr | None = None

    def stacked(self) -> tuple[Tensor, Tensor]:
        weight = self.weight if self.weight.ndim == 3 else self.weight[None]
        bias = weight.new_zeros(weight.shape[::2]) if self.bias is None else self.bias
        return weight, bias if bias.ndim == 2 else bias[None]

    def mixed(self, batch: Batch, experts: Tensor, gates: Tensor, first: int, training: bool) -> Tensor:
        """[rows, outputs]: these experts' part of the mixture."""
        hop, dropout = batch.last_hop(self.hidden, self.matrix), self.dropout * training
        return gated_aggregate(
            hop, self.hidden, *self.stacked(), experts, gates, first=first, relu=self.relu, dropout=dropout
        )

    def finished(self, batch: Batch, training: bool) -> Tensor:
        """[rows, count, outputs]: every expert's output at every row."""
        weight, bias = self.stacked()
        states = activate(self.hidden, None, self.relu, self.dropout * training)
        sums = (batch.last_hop(states, self.matrix) @ states).view(batch.size, *weight.shape[:2])
        return torch.einsum("rew,ewo->reo", sums, weight) + bias


class Mixture(Module):
    """batch -> [rows, outputs]: the sum of each row's chosen experts' outputs, times the gate's weights.

    `experts` pairs each module with its name. A module with a `count` stands for that many experts.
    """

    def __init__(self, experts: Sequence[tuple[str, Module]], gate: Module, outputs: int = 1) -> None:
        super().__init__()
        self.experts, self.gate, self.outputs = ModuleList(module for _, module in experts), gate, outputs
        self.labels = [name for name, _ in experts]
        self.counts = [count_of(module) for _, module in experts]
        self.expert_names = [each for name, module in experts for each in _names(name, module)]
        self.replayable = all(map(is_replayable, [*self.experts, gate]))
        reaches = [getattr(part, "hops", None) for part in (*self.experts, gate)]
        self.hops = None if None in reaches else max(hops or 0 for hops in reaches)
        self._left_out: str | None = None

    @contextmanager
    def without(self, name: str) -> Iterator[None]:
        """Within the block, the experts of that name add nothing."""
        self._left_out = name
        try:
            yield
        finally:
            self._left_out = None

    def forward(self, batch: Batch) -> Tensor:
        results = [
            _output_of(name, expert, batch, self.outputs)
            for name, expert in zip(self.labels, self.experts, strict=True)
        ]
        if getattr(self.gate, "reads_outputs", False):
            each = [r.finished(batch, self.training) if isinstance(r, LastHop) else r for r in results]
            results = [result.expand(-1, -1, self.outputs) for result in each]
            indices, weights = self._routed(batch, torch.cat(results, dim=1))  # type: ignore[arg-type]
        else:
            indices, weights = self._routed(batch)
        parts = [
            _weighted(result, batch, indices, weights, first, self.training)
            for result, first in zip(results, accumulate(self.counts, initial=0), strict=False)
        ]
        return sum(parts[1:], parts[0])

    def route_only(self, batch: Batch) -> None:
        """Fills `batch.details` without running the experts, unless the gate reads their outputs."""
        if getattr(self.gate, "reads_outputs", False):
            self(batch)
        else:
            self._routed(batch)

    def _routed(self, batch: Batch, *outputs: Tensor) -> tuple[Tensor, Tensor]:
        routing = self.gate(batch, *outputs)
        if not isinstance(routing, tuple) or len(routing) != 3:
            raise PluginError(f"The gate {type(self.gate).__name__} must return (indices, weights, loss).")
        indices, weights = batch.take(routing[0]), batch.take(routing[1])
        if self._left_out is not None:
            weights = weights * weights.new_tensor([n != self._left_out for n in self.expert_names])[indices]
        if self.training:
            batch.penalties.append(routing[2])
        elif batch.once:
            batch.details |= {"expert_indices": indices, "expert_weights": weights}
        else:
            batch.tracked["gate_weights"] = _mean_weights(indices, weights, len(self.expert_names))
        return indices, weights


def unmixed(name: str, expert: Module, batch: Batch, outputs: int = 1) -> Tensor:
    """[rows, outputs]: the output of an expert that has no gate; of a stack of experts, their mean."""
    count = count_of(expert)
    routing = batch.cached(lambda _: _equal_shares(batch, count), key=(_equal_shares, count))
    return _weighted(_output_of(name, expert, batch, outputs), batch, *routing, 0, expert.training)


def _equal_shares(batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    weights = batch.logits.new_full((batch.size, count), 1 / count)
    return torch.arange(count, device=weights.device).repeat(batch.size, 1), weights


def _weighted(
    result: Tensor | LastHop, batch: Batch, indices: Tensor, weights: Tensor, first: int, training: bool
) -> Tensor:
    if isinstance(result, LastHop):
        return result.mixed(batch, indices, weights, first, training)
    return mix(result, indices, weights, first)


def _output_of(name: str, expert: Module, batch: Batch, outputs: int) -> Tensor | LastHop:
    result, count, widths = expert(batch), count_of(expert), (1, outputs)
    if isinstance(result, LastHop):
        shape = result.weight.shape
        if len(shape) in (2, 3) and shape[:-2].numel() == count and shape[-1] in widths:
            return result
        came = f"a LastHop whose weight is {list(shape)}"
    elif isinstance(result, Tensor):
        rows = result.shape[0] if result.ndim else None
        if rows in (batch.size, len(batch.context.logits)) and result[0].numel() in (
            count,
            count * outputs,
        ):
            return batch.take(result).reshape(batch.size, count, -1)
        came = f"the shape {list(result.shape)}"
    else:
        came = type(result).__name__
    raise PluginError(
        f"The expert {name} returned {came}. It must give shapes.outputs = {outputs} "
        f"numbers for each of the batch's {batch.size} rows, or for each node of the graph."
    )


def _mean_weights(indices: Tensor, weights: Tensor, count: int) -> Tensor:
    if indices.is_cpu:
        return weights.new_zeros(count).index_add_(
            0, indices.flatten(), weights.flatten(), alpha=1 / len(indices)
        )
    # A GPU would add those in no fixed order.
    return expert_shares(indices, weights, 0, count).mean(0)


def count_of(expert: Module) -> int:
    return getattr(expert, "count", 1)


def _names(name: str, expert: Module) -> list[str]:
    count = count_of(expert)
    return list(getattr(expert, "names", [name] if count == 1 else [f"{name} {n + 1}" for n in range(count)]))
