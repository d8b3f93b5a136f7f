"""`graph.normalized` on the edges between new nodes and their neighbours."""

import torch
from torch import Tensor

from calkit import NewNodes


class Star:
    """The matrix's entries once a new node has joined. All but `own_loop` are [E, 1].

    What reaches a neighbour from the rest of the graph is taken to stay as it was, but for `dilution`.
    """

    def __init__(self, new: NewNodes) -> None:
        weights = new.logits.new_ones(len(new.owners), 1) if new.weights is None else new.weights[:, None]
        loop, self.new = new.kept["loop"], new
        before = [new.at_neighbours(name)[:, None].float() for name in ("in_degree", "out_degree")]
        self.degree = new.total(weights) + loop  # the new nodes' in-degree, and their out-degree
        self.their_degree = before[0] + before[1] + 2 * weights
        scale = torch.where(self.degree > 0, self.degree.rsqrt(), 1)
        into, out_of = ((each + weights).rsqrt() for each in before)
        self.own_loop = loop * scale.square()
        self.inward, self.outward = (weights * self.of_owner(scale) * each for each in (out_of, into))
        self.old_loop = loop * (before[0] * before[1]).clamp(min=1e-12).rsqrt()
        self.their_loop, self.dilution = loop * into * out_of, before[0].sqrt() * into

    def of_owner(self, values: Tensor) -> Tensor:
        """The new nodes' values, with a row for each edge."""
        return values.index_select(0, self.new.owners)

    def step(self, own: Tensor, theirs: Tensor, from_the_rest: Tensor) -> tuple[Tensor, Tensor]:
        """One product with the matrix, at the new nodes and at their neighbours."""
        at_new = self.own_loop * own + self.new.total(self.inward * theirs)
        return at_new, self.their_loop * theirs + self.outward * self.of_owner(
            own
        ) + self.dilution * from_the_rest

    def settled(self, start: Tensor, theirs: Tensor, alpha: float) -> Tensor:
        """The new nodes' x in x = (1 - alpha) start + alpha matrix @ x, from the neighbours' earlier x."""
        echo = self.inward / (1 - alpha * self.their_loop)
        arriving = self.new.total(echo * self.dilution.sqrt() * (1 - alpha * self.old_loop) * theirs)
        returning = self.own_loop + alpha * self.new.total(echo * self.outward)
        return ((1 - alpha) * start + alpha * arriving) / (1 - alpha * returning)
