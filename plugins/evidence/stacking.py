"""Bayesian softmax regression on a few columns, whose penalties are chosen by the marginal likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_ODDS_ON_OFFSET = 9  # before the labels are seen


class Group(NamedTuple):
    """Columns [rows, K] whose weights share a normal prior about 0. `spread` is a guess at its width."""

    columns: Sequence[Tensor]
    spread: float
    signed: bool = True  # if not, the weights are at least 0


@dataclass
class _Regression:
    """softmax(offset + weights @ design), for a design of the shape [weights, K, rows]."""

    offset: Tensor
    design: Tensor
    labels: Tensor

    def logits(self, weights: Tensor) -> Tensor:
        return self.offset + torch.tensordot(weights.float(), self.design, 1)

    def loss(self, weights: Tensor, precision: Tensor) -> float:
        nll = cross_entropy(self.logits(weights)[None], self.labels[None], reduction="none")
        return float(nll.sum(dtype=torch.float64) + precision @ weights**2 / 2)

    def derivatives(self, weights: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        probs = self.logits(weights).softmax(0)
        centred = self.design - (self.design * probs).sum(1, keepdim=True)
        observed = centred.gather(1, self.labels.expand(len(weights), 1, -1)).sum((1, 2), dtype=torch.float64)
        scaled = centred.mul_(probs.sqrt_()).flatten(1)
        return precision * weights - observed, (scaled @ scaled.T).double() + precision.diag()

    def improved(self, weights: Tensor, step: Tensor, lowest: Tensor, precision: Tensor) -> Tensor:
        """The longest of step, step / 2, ... that does not raise the loss."""
        before = self.loss(weights, precision)
        trials = (torch.maximum(weights + step / 2**halvings, lowest) for halvings in range(12))
        return next((trial for trial in trials if self.loss(trial, precision) <= before), weights)


def stack(offset: Tensor, groups: Sequence[Group], labels: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each group's weights, and the probability that this model is right, and not `offset` alone.

    Projected Newton steps alternate with MacKay's update of the priors, where a guess counts as one weight.
    """
    sizes = [len(group.columns) for group in groups]
    model = _Regression(offset.T, torch.stack([c.T for group in groups for c in group.columns]), labels)
    member = torch.block_diag(*(offset.new_ones(size, 1, dtype=torch.float64) for size in sizes))
    guess = member.new_tensor([group.spread**2 for group in groups])
    lowest = member.new_tensor([-math.inf if group.signed else 0 for group in groups for _ in group.columns])
    precision, weights = member @ (1 / guess), torch.zeros_like(lowest)
    for _ in range(40):
        gradient, hessian = model.derivatives(weights, precision)
        free = (weights > lowest) | (gradient < 0)
        covariance = torch.linalg.inv(torch.where(free & free[:, None], hessian, precision.diag()))
        step = -covariance @ (gradient * free)
        weights = model.improved(weights, step, lowest, precision)
        determined = 1 - precision * covariance.diagonal()
        used, precision = precision, member @ ((determined @ member + 1) / (weights**2 @ member + guess))
        if -gradient @ step < 0.01 and (precision / used).log().abs().max() < 0.05:
            break
    gain = model.loss(0 * weights, used) - model.loss(weights, used)
    log_odds = gain + (covariance * used).logdet() / 2 - math.log(_ODDS_ON_OFFSET)
    return list(weights.float().split(sizes)), log_odds.sigmoid()


def blend(logits: Tensor, log_probs: Tensor, trust: Tensor) -> Tensor:
    """ln(trust softmax(logits) + (1 - trust) probs)."""
    return torch.logaddexp(logits.log_softmax(1) + trust.log(), log_probs + (-trust).log1p())


def floored(log_probs: Tensor) -> Tensor:
    """As a column, in which a class that the classifier has ruled out does not swamp the rest."""
    return log_probs.clamp(min=-20)
