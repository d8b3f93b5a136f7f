"""GATS (Hsu et al., NeurIPS 2022): z' = z / T, where each node's T attends to its neighbours' sorted logits.

    T_i = T0 + mean_h softplus(omega d_i + sum_j alpha_ij g_j tau_jh)
    alpha_i = softmax_j leaky_relu(<z_i, z_j> / (g_i g_j)),  tau_j = s_j Theta

Here j runs over i and its neighbours, and g is learnt for the classifier's training nodes and for their
neighbours, and is 1 elsewhere. <z_i, z_j> is constant, so it is computed once, and only for the scored rows.
"""

import math
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import softplus

import calkit
from calkit import Batch, Context, Csr, NonNegative, Problem, Shapes, ops
from calkit.nn import glorot, looped_adjacency


def sorted_logits(context: Context) -> Tensor:
    """s: each row in rising order, stretched from 0 to 1. A constant row gives zeros."""
    rising = context.logits.sort(1).values
    rising -= rising[:, :1].clone()
    return rising.div_(rising[:, -1:].clamp(min=torch.finfo(rising.dtype).tiny))


def roles(context: Context) -> tuple[Tensor, Tensor]:
    """Indicators [N, 2] of the training nodes and of their neighbours, and [N, 1] of all other nodes."""
    trained = context.logits.new_zeros(len(context.logits), 1).index_fill_(0, context.train, 1)
    reached = (looped_adjacency(context.graph) @ trained).clamp(max=1)
    return torch.cat([trained, reached - trained], dim=1), 1 - reached


def neighbourhoods(batch: Batch) -> tuple[Csr, Tensor]:
    """<z_i, z_j> on the edges into the rows, and d: a row's confidence minus its neighbours' mean."""
    edges, logits = batch.select(looped_adjacency(batch.graph)), batch.context.logits
    confidence = logits.softmax(1).amax(1, keepdim=True)
    lead = batch.take(confidence) - edges @ confidence / edges.offsets.diff()[:, None]
    return ops.sampled_product(edges, batch.logits, logits), lead


class ReleasedScaling(torch.nn.Module):
    """T0 and g are free and start at 1, so T may turn negative."""

    unit: Tensor
    mean_of_heads: Tensor
    replayable, start = True, 1.0
    hops = 2  # a neighbour's g depends on its own neighbours

    def __init__(self, classes: int, heads: int) -> None:
        super().__init__()
        self.theta = glorot(classes, heads, fan_in=classes, fan_out=heads)
        self.gains = Parameter(torch.full((2, 1), self.start))
        self.base = Parameter(torch.tensor(self.start))
        self.omega = Parameter(torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("mean_of_heads", torch.full((heads, 1), 1 / heads), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        similarity, lead = batch.cached(neighbourhoods)
        inverse, messages, base = batch.shared(self, lambda: self._from_weights(batch.context))
        attended = ops.edge_softmax(similarity, batch.take(inverse), inverse, messages, product=True)
        temperature = base.addmm(softplus(attended.addcmul(self.omega, lead)), self.mean_of_heads)
        return batch.logits * (self.unit * temperature).reciprocal()

    def _from_weights(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """1 / g and g tau at every node, and T0."""
        gains, base = self.gains_and_base()
        special, other = context.cached(roles)
        g = other.addmm(special, gains)
        return g.reciprocal(), g * ops.linear(context.cached(sorted_logits), self.theta), base

    def gains_and_base(self) -> tuple[Tensor, Tensor]:
        return self.gains, self.base


class AttentionScaling(ReleasedScaling):
    """T0 and g are learnt as logarithms, and T is in units of temperature scaling's, from which it starts."""

    start = 0.0

    def gains_and_base(self) -> tuple[Tensor, Tensor]:
        # The heads add softplus(0) = ln 2 at the start.
        return self.gains.exp(), self.base.exp() * (1 - math.log(2))


class GATS(calkit.IterativeCalibrator):
    """A temperature for each node, from attention over its neighbours' logits."""

    heads: Annotated[int, msgspec.Meta(ge=1, le=256)] = 8
    weight_decay: NonNegative = 0.001

    needs_graph: ClassVar[bool] = True
    reads_features: ClassVar[bool] = False
    presets: ClassVar = calkit.paper_presets(heads=2, weight_decay=0.0)

    @property
    def keeps_predictions(self) -> bool:
        return not self.released

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return (ReleasedScaling if self.released else AttentionScaling)(shapes.classes, self.heads)

    @torch.no_grad()
    def start(self, module: Any, problem: Problem) -> None:
        if isinstance(module, AttentionScaling):
            module.unit.copy_(self.delegate("ts", problem).temperature.reshape(()))
            # Near 0, so that T starts at the unit; at exactly 0 the heads would never part.
            module.theta.mul_(1e-3)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        graph = context.graph
        return 4.0 * (graph.num_nodes * (4 * shapes.classes + 5 * self.heads) + 1.5 * graph.num_edges)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"gats": GATS}
