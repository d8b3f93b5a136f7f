"""The shared experts: a scale exp(b + sum_s w_s x_s) on the logits, fitted by Newton's method.

Each signal's weights have a normal prior, whose width is estimated from the calibration nodes (MacKay, 1992).
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from calkit import Batch, Context, Problem, Shapes
from calkit_plugins.gets.signals import Answers, signals_for

_MOST_EXPONENT = 3.0  # so the shared experts change a temperature by a factor of 20 at most
_USUAL_WIDTH = 0.15  # of a prior; it counts as much as `_USUAL_COUNT` well-determined weights
_USUAL_COUNT = 4.0
_STEPS, _SETTLED = 20, 1e-3  # Newton's method ends after so many steps, or at one so small
_CLEAR_GAIN = 2.0  # in summed held-out NLL: from losing so much to gaining it, the share goes from 0 to 1
_FEW_MISTAKES = 5  # they alone limit the sharpening, so with this many only half of the fit is used


class SharedExperts(torch.nn.Module):
    weight: Tensor
    hops = 2  # those of the signal `agreement`

    def __init__(self, names: list[str], shapes: Shapes) -> None:
        super().__init__()
        found = signals_for(names, shapes)
        self.names = list(found)
        self.signals: Any = torch.nn.ModuleList(found.values())
        self.widths = [1, *(signal.width for signal in found.values())]  # b comes first
        self.register_buffer("weight", torch.zeros(sum(self.widths)))

    def forward(self, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled logits, and the least `trust` of the signals in this graph."""
        scale, trust = batch.context.cached(lambda context: self._scales(context, temperature), key=self)
        return batch.logits * batch.select(scale), trust

    def _scales(self, context: Context, temperature: Tensor) -> tuple[Tensor, Tensor]:
        answers, (offset, *weights) = Answers(context, temperature), self.weight.split(self.widths)
        exponents, trust = offset.repeat(len(context.logits)), offset.new_ones(())
        for signal, weight in zip(self.signals, weights, strict=True):
            exponents += signal.times(answers, weight)
            trust = trust.minimum(signal.trust(answers))
        trust = context.of_whole_graph("trust", trust.clone)
        return _scale(trust * exponents)[:, None], trust

    def fit(self, problem: Problem, temperature: Tensor) -> dict[str, float]:
        """Returns the rise in leave-one-out NLL without each signal."""
        answers, rows = Answers(problem.context, temperature), problem.calibration
        columns = [signal.measure(answers)[rows] for signal in self.signals]
        design = torch.cat([answers.logits.new_ones(len(rows), 1), *columns], dim=1)
        groups = torch.arange(len(self.widths)).repeat_interleave(torch.tensor(self.widths))
        gaps = (answers.logits - answers.top)[rows]
        regression = _Regression(design, groups, gaps, problem.labels[rows], problem.weights_at(rows))
        regression.solve()
        with_all = regression.held_out_loss()
        share = regression.share(with_all)
        self.weight.copy_(regression.weight * share)
        return {
            name: regression.without(group).held_out_loss() - with_all if share else 0.0
            for group, name in enumerate(self.names, start=1)
        }


def _scale(exponents: Tensor) -> Tensor:
    return exponents.clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp()


class _Regression:
    """The posterior mode of w, where a node's label is drawn from softmax(gaps * exp(design @ w))."""

    def __init__(
        self, design: Tensor, groups: Tensor, gaps: Tensor, labels: Tensor, counts: Tensor | None
    ) -> None:
        self.design, self.groups, self.gaps = design.cpu().double(), groups, gaps.cpu().T.contiguous()
        self.observed = self.gaps.gather(0, labels.cpu()[None])[0]
        counts = torch.ones(len(design)) if counts is None else counts.cpu()
        # Uneven weights say less than their sum: this is Kish's effective sample size.
        self.counts = counts.double() * (counts.sum() / counts.square().sum())
        self.weight = self.design.new_zeros(len(groups))
        self.precision = torch.full_like(self.weight, _USUAL_WIDTH**-2)

    @property
    def exponents(self) -> Tensor:
        return self.design @ self.weight

    def loss(self, exponents: Tensor) -> float:
        """The mean NLL."""
        scale = _scale(exponents.float())
        losses = (self.gaps * scale).exp_().sum(0).log_() - scale * self.observed
        return float(self.counts @ losses.double() / self.counts.sum())

    def _linearise(self) -> None:
        """Each node's gradient and Fisher information in its exponent, and the information in w."""
        scale = _scale(self.exponents.float())
        logits = self.gaps * scale
        probs = logits.softmax(0)
        mean = (probs * logits).sum(0)
        self.slope = self.counts * (mean - scale * self.observed)
        self.curvature = self.counts * (probs * (logits - mean).square_()).sum(0)
        self.information = self.design.T @ (self.design * self.curvature[:, None])

    def solve(self) -> None:
        for _ in range(_STEPS):
            self._linearise()
            covariance = torch.linalg.inv(self.information + self.precision.diag())
            step = self._damped(covariance @ (self.design.T @ self.slope + self.precision * self.weight))
            self.weight = self.weight - step
            if step.abs().max() < _SETTLED:
                break
            determined = self.groups.bincount(1 - self.precision * covariance.diagonal())
            squares = self.groups.bincount(self.weight.square())
            precision = (determined + _USUAL_COUNT) / (squares + _USUAL_COUNT * _USUAL_WIDTH**2)
            self.precision = precision[self.groups]
        self._linearise()

    def _damped(self, step: Tensor) -> Tensor:
        """The step, halved until it goes downhill."""

        def energy(weight: Tensor) -> float:
            prior = self.precision @ weight.square() / 2
            return self.loss(self.design @ weight) + float(prior / self.counts.sum())

        now = energy(self.weight)
        for _ in range(_STEPS):
            if energy(self.weight - step) <= now:
                return step
            step = step / 2
        return torch.zeros_like(step)

    def share(self, held_out_loss: float) -> float:
        """How much of w to use, from 0 to 1."""
        gain = float(self.counts.sum()) * (self.loss(0 * self.exponents) - held_out_loss)
        mistakes = float(self.counts[self.observed < 0].sum())
        return min(max((1 + gain / _CLEAR_GAIN) / 2, 0), 1) * mistakes / (mistakes + _FEW_MISTAKES)

    def held_out_loss(self) -> float:
        """The leave-one-out NLL, by one Newton step for each node (Rad and Maleki, 2020)."""
        covariance = torch.linalg.inv(self.information + self.precision.diag())
        variance = ((self.design @ covariance) * self.design).sum(1)
        return self.loss(self.exponents + self.slope * variance / (1 - self.curvature * variance))

    def without(self, group: int) -> Self:
        """The solution without that group's columns."""
        other, kept = copy.copy(self), self.groups != group
        other.design, other.groups = self.design[:, kept], self.groups[kept]
        other.weight, other.precision = self.weight[kept], self.precision[kept]
        other.solve()
        return other
