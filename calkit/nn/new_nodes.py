"""Nodes that join a graph after `prepare`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from calkit.ops.csr import Csr


@dataclass
class NewNodes:
    """The input of a module's `at_new_nodes`. Each of M nodes joins the graph as if it were the only one.

    Edge e joins the new node `owners[e]` and the graph's node `neighbours[e]`, both ways. Edges are sorted by
    owner and then by neighbour, and none is repeated. `kept` has what the module left with `batch.keep`.
    """

    logits: Tensor  # [M, K]
    features: Tensor | Csr | None  # dense or sparse, as the graph's are
    owners: Tensor
    neighbours: Tensor
    weights: Tensor | None  # [E], in the units of `graph.weights`; None if all are 1
    kept: Mapping[str, Tensor]
    details: dict[str, Tensor] = field(default_factory=dict)

    def at_neighbours(self, name: str) -> Tensor:
        """A kept table's row for each edge."""
        return self.kept[name].index_select(0, self.neighbours)

    def total(self, values: Tensor) -> Tensor:
        """[M, width]: for each new node, the sum of [E, width] `values` over its edges."""
        return values.new_zeros(self.logits.shape[0], values.shape[1]).index_add_(0, self.owners, values)
