"""MaxEnt loss (Neo, AAAI 2024): focal loss plus constraints on moments of the predicted class number.

Classes are treated as the numbers k = 0..K-1, and each label of a multi-label task as the numbers
0 and 1. A multiplier solves  sum_k f_k exp(-1 - multipliers . f_k) = target  for the statistics f.
"""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import calkit

Array = NDArray[np.float64]
Form = Literal["mean", "variance", "mean_variance", "abstract"]

# A target of 0, as for a label that is never positive, would need an infinite multiplier.
SMALLEST_TARGET = 1e-6


class MaxEnt(torch.nn.Module):
    """Focal loss plus a penalty on moments that stray from the training prior's and from the label's.

    `form` picks the moments; "abstract" is the abstract's Equation 2. `prior` holds the class
    frequencies, or each label's positive rate. No multiplier is negative unless a paper preset is given.
    """

    multipliers: Tensor  # [classes or labels, constraints]
    statistics: Tensor  # [classes, constraints]: the powers of k whose expectations are constrained
    prior_moments: Tensor  # [1 or labels, constraints]
    label_moments: Tensor  # [classes, constraints]: the moments of each one-hot label

    def __init__(
        self,
        registry: calkit.Registry,
        *,
        prior: tuple[float, ...],
        form: Form = "mean",
        gamma: calkit.NonNegative | None = None,
        multilabel: bool = False,
        preset: str | None = None,
    ) -> None:
        super().__init__()
        self.focal = registry.loss("focal", gamma=gamma, multilabel=multilabel, preset=preset)
        self.replayable = getattr(self.focal, "replayable", False)
        self.form, self.multilabel, self.released = form, multilabel, calkit.is_released(preset)
        priors = _as_distributions(prior, multilabel)
        # Only Equation 2 counts the classes from 1.
        k = np.arange(priors.shape[1], dtype=float) + (form == "abstract" and not multilabel)
        statistics = k[:, None] ** {"variance": [2], "mean_variance": [1, 2]}.get(form, [1])
        if multilabel:
            multipliers = _label_multipliers(priors, form, self.released)
        else:
            multipliers = _class_multipliers(priors[0], k, form, self.released)
        self.register_buffer("multipliers", torch.tensor(np.array(multipliers)))
        self.register_buffer("statistics", torch.tensor(statistics))
        self.register_buffer("prior_moments", self._centred(torch.tensor(priors @ statistics)))
        self.register_buffer("label_moments", self._centred(self.statistics))

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel, weights)
        self._require_prior_fits(batch.log_probs.shape[1])
        if self.statistics.device != logits.device:
            self.to(logits.device)
        # float64, because a variance is a small difference of numbers as large as K^2.
        moments = self._centred(batch.log_probs.exp().double() @ self.statistics.double())
        penalty = self._equation_2(batch, moments) if self.form == "abstract" else self._coded(batch, moments)
        if self.released and self.multilabel:
            penalty = penalty * len(self.multipliers)  # the authors sum over labels
        focal = self.focal(logits, labels) if weights is None else self.focal(logits, labels, weights)
        return focal + penalty.to(batch.log_probs.dtype)

    def _coded(self, batch: calkit.nn.LabelledBatch, moments: Tensor) -> Tensor:
        """Per item, the global constraint and (for multi-class tasks only) the local one."""
        gaps = (moments - self.prior_moments).abs()
        if self.multilabel:
            return batch.mean((self.multipliers * gaps).sum(-1))
        gaps = gaps + (moments - self.label_moments[batch.labels]).abs()
        return batch.mean((self.multipliers[batch.labels] * gaps).sum(-1))

    def _equation_2(self, batch: calkit.nn.LabelledBatch, moments: Tensor) -> Tensor:
        """lambda (E[k] - mu) over the batch. As printed it is signed, and pays for undershooting mu."""
        gaps = (moments - self.prior_moments)[..., 0]
        if not self.released:
            gaps = gaps * torch.where(batch.known, gaps, 0).sum(0).sign()
        return batch.mean(self.multipliers[:, 0] * gaps)

    def _centred(self, moments: Tensor) -> Tensor:
        """For two constraints, (E[k], E[k^2]) becomes (mean, variance)."""
        if self.form != "mean_variance":
            return moments
        mean, square = moments.unbind(-1)
        return torch.stack([mean, square - mean**2], dim=-1)

    def _require_prior_fits(self, columns: int) -> None:
        entries = len(self.multipliers if self.multilabel else self.statistics)
        if columns != entries:
            raise calkit.InputError(
                f"maxent's prior has {entries} entries, but logits has {columns} columns."
            )


def _as_distributions(prior: tuple[float, ...], multilabel: bool) -> Array:
    """One row of class probabilities, or one row (1 - rate, rate) per label."""
    values = np.array(prior, dtype=float)
    if multilabel:
        if not (len(values) and ((values >= 0) & (values <= 1)).all()):
            raise calkit.InputError(f"prior must hold one positive rate from 0 to 1 per label, not {prior}.")
        return np.stack([1 - values, values], axis=1)
    if not (len(values) > 1 and (values >= 0).all() and 0 < values.sum() < np.inf):
        raise calkit.InputError(f"prior must hold the frequencies of two or more classes, not {prior}.")
    return values[None] / values.sum()


def _class_multipliers(prior: Array, k: Array, form: Form, released: bool) -> list[Array]:
    """For each class c, against the midpoint of the prior's moment and the class's own."""
    mu, nu = float(prior @ k), float(prior @ k**2)
    if form == "abstract":
        return [solve_multipliers([k], [mu], released)]
    if form == "mean":
        return [solve_multipliers([k], [(mu + c) / 2], released) for c in k]
    if form == "variance":
        return [solve_multipliers([k**2], [(nu + c**2) / 2], released) for c in k]
    means, variances = (mu + k) / 2, (nu - mu**2 + (k - mu) ** 2) / 8
    return [
        solve_multipliers([k, (k - mean) ** 2], [mean, variance], released)
        for mean, variance in zip(means, variances, strict=True)
    ]


def _label_multipliers(priors: Array, form: Form, released: bool) -> list[Array]:
    """For each label, against its positive rate. The released code solves for the negative rate."""
    k, rates = np.array([0.0, 1.0]), priors[:, 0 if released else 1]
    if form != "mean_variance":
        return [solve_multipliers([k], [rate], released) for rate in rates]
    if released:
        raise calkit.InputError(
            "The paper's code has no multi-label mean_variance form. Leave out the preset."
        )
    return [solve_multipliers([k, (k - rate) ** 2], [rate, rate * (1 - rate)]) for rate in rates]


def solve_multipliers(statistics: list[Array], targets: list[float], signed: bool = False) -> Array:
    """Newton-Raphson from 0, with each step halved until it lowers the convex dual.

    Unless `signed`, multipliers stay at or above 0, where the dual always has a minimum: a constraint
    whose multiplier would be negative is switched off.
    """
    f, target = np.array(statistics), np.maximum(targets, SMALLEST_TARGET)
    lowest = -np.inf if signed else 0.0
    multipliers = np.zeros(len(target))
    for _ in range(200):
        weights = np.exp(-1 - multipliers @ f)
        residual = f @ weights - target
        free = (multipliers > lowest) | (residual > 0)
        if (np.abs(residual) <= 1e-10 * target)[free].all():
            return multipliers
        step = np.zeros_like(multipliers)
        jacobian = (f[free] * weights) @ f[free].T
        # The ridge gives a direction even where two statistics are proportional.
        jacobian += np.diag(1e-12 * jacobian.diagonal() + 1e-100)
        step[free] = np.linalg.solve(jacobian, residual[free])
        multipliers = _backtrack(f, target, multipliers, step, lowest)
    raise calkit.InputError(
        "With this prior, the equations for maxent's multipliers have no solution (the paper's code "
        "diverges here). Leave out the preset, or use form=mean."
    )


def _backtrack(f: Array, target: Array, start: Array, step: Array, lowest: float) -> Array:
    def dual(multipliers: Array) -> float:
        with np.errstate(over="ignore"):
            return np.exp(-1 - multipliers @ f).sum() + multipliers @ target

    # Shorten a step that would cross the bound, so that it ends exactly on it.
    crossing = (start > lowest) & (start + step < lowest)
    if crossing.any():
        step = step * (1 + 1e-12) * np.min(start[crossing] / -step[crossing])
    current = dual(start)
    for halvings in range(60):
        candidate = np.maximum(start + step / 2**halvings, lowest)
        if dual(candidate) <= current + 1e-14 * (1 + abs(current)):
            return candidate
    return start


@calkit.hookimpl
def calkit_losses() -> dict[str, Any]:
    return {"maxent": MaxEnt}
