"""Bayesian softmax regression on a few columns, whose penalties are chosen by the marginal likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_ODDS_ON_OFFSET = 9  # before the labels are seen
_RULED_OUT = -1e30
_MOST_STEPS, _MOST_HALVINGS = 40, 12
_SETTLED_NATS, _SETTLED_PRIORS = 0.01, 0.05  # a step's expected gain, and the relative change of a prior


class Group(NamedTuple):
    """Columns [rows, K] whose weights share a normal prior about 0. `spread` is a guess at its width."""

    columns: Sequence[Tensor]
    spread: float
    signed: bool = True  # if not, the weights are at least 0


class Targets(NamedTuple):
    """The rows' labels, and how often each row counts (None for once)."""

    labels: Tensor
    given_weights: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        return torch.ones_like(self.labels).float() if self.given_weights is None else self.given_weights

    def effective(self) -> "Targets":
        """With weights that sum to Kish's effective number of rows."""
        weights = self.weights / self.weights.max()
        return Targets(self.labels, weights * weights.sum() / weights.square().sum())

    def mean(self, values: Tensor) -> Tensor:
        return self.weights @ values / self.weights.sum()

    def nll(self, logits: Tensor) -> float:
        """The total, for logits of the shape [K, rows]."""
        each = cross_entropy(logits[None], self.labels[None], reduction="none")[0]
        return float((each * self.weights).sum(dtype=torch.float64))


@dataclass
class _Regression:
    """softmax(offset + weights @ design), for a design of the shape [columns, K, rows].

    Weights beyond the design's columns are a shift for each class.
    """

    offset: Tensor
    design: Tensor
    targets: Targets

    def logits(self, weights: Tensor) -> Tensor:
        slopes, shifts = weights.float().tensor_split([len(self.design)])
        logits = self.offset + torch.tensordot(slopes, self.design, 1)
        return logits.add_(shifts[:, None]) if len(shifts) else logits

    def loss(self, weights: Tensor, precision: Tensor) -> float:
        return self.targets.nll(self.logits(weights)) + float(precision @ weights**2 / 2)

    def derivatives(self, weights: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        labels, counts = self.targets.labels, self.targets.weights
        probs = self.logits(weights).softmax(0)
        centred, mass = self.design - (self.design * probs).sum(1, keepdim=True), probs * counts
        at_labels = centred.gather(1, labels.expand(len(centred), 1, -1))[:, 0]
        gradient = -(at_labels * counts).sum(1, dtype=torch.float64)
        mixed = (centred * mass).sum(2) if len(weights) > len(centred) else None
        scaled = centred.mul_(mass.sqrt()).flatten(1)
        hessian = scaled @ scaled.T
        if mixed is not None:
            seen = (labels == torch.arange(len(probs), device=labels.device)[:, None]) * counts
            gradient = torch.cat([gradient, (mass - seen).sum(1, dtype=torch.float64)])
            # Each row of this block sums to 0, which gives its diagonal without cancellation.
            shifts = -(mass @ probs.T).double().fill_diagonal_(0)
            shifts -= shifts.sum(1).diag()
            hessian = torch.cat([torch.cat([hessian, mixed], 1), torch.cat([mixed.T, shifts], 1)])
        return gradient + precision * weights, hessian.double() + precision.diag()

    def improved(self, weights: Tensor, step: Tensor, lowest: Tensor, precision: Tensor) -> Tensor:
        """The longest of step, step / 2, ... that does not raise the loss."""
        before = self.loss(weights, precision)
        trials = (torch.maximum(weights + step / 2**halvings, lowest) for halvings in range(_MOST_HALVINGS))
        return next((trial for trial in trials if self.loss(trial, precision) <= before), weights)


def stack(
    offset: Tensor, groups: Sequence[Group], targets: Targets, shift_spread: float | None = None
) -> tuple[list[Tensor], Tensor]:
    """Each group's weights, and the probability that this model is right, and not `offset` alone.

    With `shift_spread`, a last group has a shift for each class. Projected Newton steps alternate with
    MacKay's update of the priors, where a guess counts as one weight.
    """
    # A class that no row has would never be predicted again, so the rows only choose among the others.
    is_absent = torch.ones_like(offset[0], dtype=torch.bool).index_fill_(0, targets.labels, False)
    offset = offset.masked_fill(is_absent, _RULED_OUT)
    model = _Regression(offset.T, torch.stack([c.T for group in groups for c in group.columns]), targets)
    priors = [(len(group.columns), group.spread, group.signed) for group in groups]
    priors += [] if shift_spread is None else [(offset.shape[1], shift_spread, True)]
    sizes = [size for size, _, _ in priors]
    member = torch.block_diag(*(offset.new_ones(size, 1, dtype=torch.float64) for size in sizes))
    guess = member.new_tensor([spread**2 for _, spread, _ in priors])
    lowest = member.new_tensor(
        [-math.inf if signed else 0 for size, _, signed in priors for _ in range(size)]
    )
    precision, weights = member @ (1 / guess), torch.zeros_like(lowest)
    for _ in range(_MOST_STEPS):
        gradient, hessian = model.derivatives(weights, precision)
        free = (weights > lowest) | (gradient < 0)
        covariance = torch.linalg.inv(torch.where(free & free[:, None], hessian, precision.diag()))
        step = -covariance @ (gradient * free)
        weights = model.improved(weights, step, lowest, precision)
        determined = 1 - precision * covariance.diagonal()
        used, precision = precision, member @ ((determined @ member + 1) / (weights**2 @ member + guess))
        if -gradient @ step < _SETTLED_NATS and (precision / used).log().abs().max() < _SETTLED_PRIORS:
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
