"""The built-in experts. Each module stacks one expert for every combination of inputs that it is given."""

from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Batch, Depth, LastHop, Rate, Shapes, Width, ops
from calkit.nn import BlockLinear, GraphAttention, InputLayer, looped_adjacency
from calkit_plugins.gets.inputs import Structure, inputs_for


class _Stack(torch.nn.Module):
    """A first layer on the inputs, then the `later` linear maps, of which the last gives the outputs."""

    maps_per_layer, reads_edges = 1, True
    replayable = True

    def __init__(
        self,
        shapes: Shapes,
        *,
        inputs: tuple[str, ...] = ("logits",),
        layers: Depth = 2,
        hidden: Width = 16,
        dropout: Rate = 0.5,
        feature_width: Width = 16,
        structure: Structure = "degree",
        structure_width: Width = 16,
        preset: str | None = None,
    ) -> None:
        super().__init__()
        source = inputs_for(preset)(shapes, feature_width, structure_width, structure)
        found = [group for group in map(source.combination, inputs) if group]
        if not found:
            raise calkit.InputError(f"The experts' inputs are {list(inputs)}, but the graph has no features.")
        self.names = ["+".join(group) for group in found]
        self.count, self.dropout, self.hops = len(found), dropout, layers * self.reads_edges
        widths = [hidden] * (layers * self.maps_per_layer - 1) + [shapes.outputs]
        self.first = InputLayer([list(group.values()) for group in found], widths[0])
        self.bias = torch.nn.Parameter(torch.zeros(self.first.columns))
        later = [BlockLinear(self.count, hidden, width) for width in widths[1:]]
        self.later: Any = torch.nn.ModuleList(later)
        self.complete(widths, released := calkit.is_released(preset))
        if later and not released:
            # Outputs start near 0, so that stopping early means staying near temperature scaling.
            later[-1].weight.detach().mul_(0.1)

    def complete(self, widths: list[int], released: bool) -> None:
        """Adds the weights that are particular to a backbone."""

    def activated(self, states: Tensor) -> Tensor:
        return ops.activate(states, dropout=self.dropout * self.training)

    def first_hop(self, batch: Batch, at: Batch, matrix: calkit.Csr | None = None) -> Tensor:
        """The first convolution, at the sources of `at`."""
        return batch.shared(
            self, lambda: at.convolve(self.first(batch.context), self.bias, self.first.columns, matrix)
        )


class GCN(_Stack):
    """Graph convolutions, with ReLU and dropout between them."""

    def forward(self, batch: Batch) -> Tensor | LastHop:
        states = self.first_hop(batch, batch if len(self.later) == 1 else batch.everywhere)
        if not self.later:
            return states
        *middle, last = self.later
        for layer in middle:
            states = layer(batch.graph.normalized @ self.activated(states))
        return LastHop(states, last.weight, last.bias, relu=True, dropout=self.dropout)


class GAT(_Stack):
    """Attention layers with two heads (one if the width is odd), with ReLU and dropout between them.

    As released, the last of several layers is a linear map alone, with no activation before it.
    """

    def complete(self, widths: list[int], released: bool) -> None:
        attended = widths[:-1] if released and len(widths) > 1 else widths
        heads = [2 - width % 2 for width in attended]
        self.attention = torch.nn.ModuleList(
            GraphAttention(self.count * n, width // n) for n, width in zip(heads, attended, strict=True)
        )

    def forward(self, batch: Batch) -> Tensor:
        adjacency, (*inner, last) = looped_adjacency(batch.graph), self.attention

        def before_dropout() -> Tensor:
            states = ops.product_sum(self.first(batch.context), self.bias, self.first.columns)
            return inner[0](adjacency, states) if inner else states

        states = batch.shared(self, before_dropout)
        for depth, layer in zip(range(1, len(self.attention)), self.later, strict=False):
            states = layer(self.activated(states))
            states = inner[depth](adjacency, states) if depth < len(inner) else states
        states = last(batch.select(adjacency), states, batch.rows)
        return self.later[-1](states) if len(self.later) > len(inner) else states


class GIN(_Stack):
    """Sums over neighbours, each followed by a two-layer perceptron."""

    maps_per_layer = 2

    def forward(self, batch: Batch) -> Tensor:
        adjacency, (second, *rest) = batch.graph.adjacency, self.later
        states = second(
            self.first_hop(batch, batch if len(rest) == 2 else batch.everywhere, adjacency).relu()
        )
        for inner, outer in zip(rest[::2], rest[1::2], strict=True):
            hop = batch.last_hop(states, adjacency) if outer is rest[-1] else adjacency
            states = outer(inner(hop @ self.activated(states)).relu())
        return states


class MLP(_Stack):
    """A perceptron on each node's own inputs."""

    reads_edges = False

    def forward(self, batch: Batch) -> Tensor:
        terms = [term._replace(left=batch.select(term.left)) for term in self.first(batch.context)]
        states = ops.product_sum(terms, self.bias, self.first.columns)
        for layer in self.later:
            states = layer(self.activated(states))
        return states


@calkit.hookimpl
def calkit_experts() -> dict[str, Any]:
    return {"gcn": GCN, "gat": GAT, "gin": GIN, "mlp": MLP}
