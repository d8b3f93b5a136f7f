"""HoTS (arXiv 2609.32426): z' = z / T, from a node's normalised entropy e and its estimated homophily h.

T = clip(T0 + beta sqrt(2 K ln K max(1 - e, 0.001)) / (|h - 1/K| / (1 - 1/K) + 0.02)^alpha, 0.05, 50)
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

import calkit
from calkit import Batch, Context, Count, Problem, Shapes, Width
from calkit.nn import FirstHop, NodeScale, features_input, glorot, logits_input
from calkit_plugins.sources.known_labels import KnownLabels


class Homophily(torch.nn.Module):
    """h: a two-layer GCN on the features, or on the logits if there are none."""

    def __init__(self, shapes: Shapes, hidden: int, standardize: bool) -> None:
        super().__init__()
        source = features_input(shapes) if shapes.features else logits_input(shapes)
        self.first = FirstHop([replace(source, standardize=standardize)], hidden)
        self.weight = glorot(hidden, 1, fan_in=hidden, fan_out=1)
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        messages = self.first(batch).relu() @ self.weight
        return (batch.last_hop(messages) @ messages + self.bias).sigmoid()


def observed_homophily(context: Context, train_only: bool) -> tuple[Tensor, Tensor]:
    """The labelled nodes that have labelled neighbours, and the share of those that have the same label."""
    data = KnownLabels(Batch(context))
    data = data.of_training_nodes() if train_only else data
    votes = data.votes()
    alike, total = (votes * data.labels.filled()).sum(1), votes.sum(1)
    rows = ((data.known >= 0) & (total > 0)).nonzero()[:, 0]
    return rows, (alike / total)[rows, None]


class ReleasedScaling(torch.nn.Module):
    """The formula above, on the features as they are. h learns from all known labels."""

    replayable, hops = True, 2
    start, standardize, train_only = (0.5, 0.5, 0.0), False, False

    def __init__(self, shapes: Shapes, hidden: int) -> None:
        super().__init__()
        self.homophily = Homophily(shapes, hidden, self.standardize)
        self.coefficients = torch.nn.Parameter(
            torch.tensor(self.start)
        )  # T0, beta and alpha, before softplus

    def logits(self, batch: Batch) -> Tensor:
        return batch.logits

    def constants(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """z, the square root in T, and the base of its power."""
        logits, classes = self.logits(batch), batch.logits.shape[1]
        entropy = torch.special.entr(logits.softmax(1)).sum(1, keepdim=True) / math.log(classes)
        signal = (2 * classes * math.log(classes) * (1 - entropy).clamp(min=0.001)).sqrt()
        with torch.no_grad():
            h = self.homophily(Batch(batch.context, batch.rows, once=True))
        return logits, signal, ((h - 1 / classes) / (1 - 1 / classes)).abs() + 0.02

    def temperature(self, signal: Tensor, homophily: Tensor) -> Tensor:
        t0, beta, alpha = softplus(self.coefficients)
        t0, beta, alpha = t0 + 0.1, beta + 0.01, alpha + 0.01  # their lower bounds
        return (t0 + beta * signal / homophily**alpha).clamp(0.05, 50)

    def forward(self, batch: Batch) -> Tensor:
        logits, signal, homophily = batch.cached(self.constants)
        return logits / self.temperature(signal, homophily)


class HomophilyScaling(ReleasedScaling):
    """The same after temperature scaling, with a T that starts at about 1. h learns from training labels."""

    start, standardize, train_only = (0.2, -4.0, -2.0), True, True

    def __init__(self, shapes: Shapes, hidden: int) -> None:
        super().__init__(shapes, hidden)
        self.scale = NodeScale()

    def logits(self, batch: Batch) -> Tensor:
        return batch.logits / self.scale.temperature

    def temperature(self, signal: Tensor, homophily: Tensor) -> Tensor:
        return 1 + (super().temperature(signal, homophily) - 1) * self.scale.begun()


class HoTS(calkit.NodeTemperature):
    """A temperature for each node, from its entropy and its estimated homophily.

    The estimate learns from the training labels; under a paper preset, from the calibration labels too.
    """

    hidden: Width = 32
    homophily_epochs: Count = 200

    presets: ClassVar = calkit.paper_presets()

    def build(self, shapes: Shapes) -> torch.nn.Module:
        return (ReleasedScaling if self.released else HomophilyScaling)(shapes, self.hidden)

    def start(self, module: ReleasedScaling, problem: Problem) -> None:
        super().start(module, problem)
        # A context of its own: the labels are needed to fit h, and not to apply it.
        context = Context(problem.context.graph, problem.context.logits, problem.train, problem.labels)
        rows, shares = observed_homophily(context, module.train_only)
        if len(rows):
            batch, estimate = problem.batch(rows), module.homophily
            schedule = calkit.Schedule(self.homophily_epochs, None, 0.01, 1e-4, restore=False, replay=True)
            # It never stops early, so any constant serves as the stopping value.
            calkit.descend(estimate, lambda: (estimate(batch) - shares).square().mean(), shares.sum, schedule)
        module.homophily.requires_grad_(False)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"hots": HoTS}
