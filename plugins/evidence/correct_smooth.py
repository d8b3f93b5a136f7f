"""Correct and Smooth (Huang et al., ICLR 2021), followed by temperature scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import one_hot

import calkit
from calkit import Batch, Context, Csr, NewNodes, Problem, Rate, Shapes
from calkit_plugins.evidence.stacking import Group, Targets, blend, floored, stack
from calkit_plugins.sources.known_labels import FOLDS, KnownLabels
from calkit_plugins.sources.star import Star

_LARGEST_SCALE = 1000  # beyond it no error has arrived, and the method leaves the row unscaled


@dataclass(frozen=True)
class Propagation:
    steps: int
    correction: float
    smoothing: float

    def spread(self, matrix: Csr, start: Tensor, alpha: float, lowest: float) -> Tensor:
        values, restart = start, (1 - alpha) * start
        for _ in range(self.steps):
            values = torch.add(restart, matrix @ values, alpha=alpha).clamp_(lowest, 1)
        return values

    def __call__(self, matrix: Csr, probs: Tensor, known: Tensor, keep: Callable[..., None]) -> Tensor:
        """Spreads the errors at known nodes and adds them, at their usual size; then spreads the labels."""
        seen, labels = (known >= 0)[:, None], one_hot(known.clamp(min=0), probs.shape[1]).float()
        errors = (labels - probs) * seen
        spread, size = (
            self.spread(matrix, errors, self.correction, -1),
            errors.abs().sum() / seen.sum().clamp(min=1),
        )
        smoothed = self.spread(
            matrix, torch.where(seen, labels, _corrected(probs, spread, size)), self.smoothing, 0
        )
        keep(errors=spread, size=size, smoothed=smoothed)
        return smoothed

    def at_new_nodes(self, new: NewNodes, probs: Tensor) -> Tensor:
        """Log-probabilities, from where both phases settle if only the neighbours respond."""
        star = Star(new)
        errors = star.settled(0 * probs, new.at_neighbours("errors"), self.correction)
        corrected = _corrected(probs, errors, new.kept["size"])
        return _logs(star.settled(corrected, new.at_neighbours("smoothed"), self.smoothing).clamp_(0, 1))

    def log_probs(self, batch: Batch, probs: Tensor) -> Tensor:
        """Known labels are split into folds, and a known row's result leaves out its own fold."""
        known, scores = batch.context.known, torch.empty_like(batch.logits)
        fold = torch.where(known >= 0, KnownLabels(batch).folds, FOLDS)
        parts = set(batch.take(fold).unique().tolist()) | (set() if batch.kept is None else {FOLDS})
        for part in sorted(parts):  # that of the unknown nodes is last, so its tables are the ones kept
            spread = self(batch.graph.normalized, probs, known.masked_fill(fold == part, -1), batch.keep)
            scores = torch.where(batch.take(fold == part)[:, None], batch.take(spread), scores)
        return _logs(scores)


def _corrected(probs: Tensor, errors: Tensor, size: Tensor) -> Tensor:
    scale = size / errors.abs().sum(1, keepdim=True)
    return probs + torch.where(scale <= _LARGEST_SCALE, scale, 1) * errors


def _logs(scores: Tensor) -> Tensor:
    return (scores + 1e-6).log().log_softmax(1)


class Smoothed(torch.nn.Module):
    """Weighs temperature scaling's p against g, which is p corrected and smoothed: a ln p + b ln g."""

    temperature: Tensor
    weight: Tensor
    trust: Tensor

    def __init__(self, propagation: Propagation) -> None:
        super().__init__()
        self.propagation = propagation
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("weight", torch.zeros(2))
        self.register_buffer("trust", torch.zeros(()))

    def columns(self, batch: Batch, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
        log_probs = (batch.context.logits / temperature).log_softmax(1)
        return batch.take(log_probs), self.propagation.log_probs(batch, log_probs.exp())

    def forward(self, batch: Batch) -> Tensor:
        return self.weighed(*self.columns(batch, self.temperature))

    def at_new_nodes(self, new: NewNodes) -> Tensor:
        own = (new.logits / self.temperature).log_softmax(1)
        return self.weighed(own, self.propagation.at_new_nodes(new, own.exp()))

    def weighed(self, own: Tensor, smoothed: Tensor) -> Tensor:
        return blend(own + self.weight[0] * floored(own) + self.weight[1] * smoothed, own, self.trust)

    def fit(self, problem: Problem, temperature_of: Callable[[Problem], Tensor]) -> None:
        self.temperature.copy_(temperature_of(problem))
        problem = problem.without_copies()
        rows, context = problem.calibration, problem.context
        known = KnownLabels(problem.batch(rows)).without_copies().known
        own, smoothed = self.columns(
            Batch(Context(context.graph, context.logits, None, known), rows), self.temperature
        )
        targets = Targets(problem.labels[rows], problem.weights_at(rows)).effective()
        (weight,), trust = stack(own, [Group([floored(own), smoothed], spread=0.5)], targets)
        self.weight.copy_(weight)
        self.trust.copy_(trust)


class ReleasedSmoothed(Smoothed):
    """ln g / T, where g is made from the classifier's own probabilities."""

    def forward(self, batch: Batch) -> Tensor:
        return self.columns(batch, 1.0)[1] / self.temperature

    def at_new_nodes(self, new: NewNodes) -> Tensor:
        return self.propagation.at_new_nodes(new, new.logits.softmax(1)) / self.temperature

    def fit(self, problem: Problem, temperature_of: Callable[[Problem], Tensor]) -> None:
        smoothed = self.columns(problem.batch(problem.calibration), 1.0)[1]
        self.temperature.copy_(temperature_of(problem.with_logits(smoothed)))


class CorrectAndSmooth(calkit.Calibrator):
    """Spreads errors and known labels over the graph, then scales the result. It may change predictions.

    `correction` and `smoothing` are the shares that each step of the two phases takes from the neighbours.
    """

    steps: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20
    correction: Rate = 0.8
    smoothing: Rate = 0.8

    needs_graph: ClassVar[bool] = True
    reads_features: ClassVar[bool] = False
    presets: ClassVar = calkit.paper_presets(steps=50)

    def build(self, shapes: Shapes) -> torch.nn.Module:
        propagation = Propagation(self.steps, self.correction, self.smoothing)
        return (ReleasedSmoothed if self.released else Smoothed)(propagation)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        return 12 * super().memory_needed(shapes, context)

    def solve(self, module: Smoothed, problem: Problem) -> None:
        module.fit(problem, lambda problem: self.delegate("ts", problem).temperature.detach())


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"correct_smooth": CorrectAndSmooth}
