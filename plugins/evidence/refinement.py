"""A last correction of the posterior q: a scale and a shift for each class, and a curve in q itself.

Weights that all classes share miss, for example, a word that marks one class almost surely.
"""

import torch
from torch import Tensor

from calkit_plugins.evidence.stacking import Group, Targets, floored, stack

_KNOTS = (0.3, 0.4, 0.5, 0.65)  # the probabilities at which the curve may bend
_SCALE_SIZE, _SHIFT_SIZE, _BEND_SIZE = 0.3, 0.2, 4.0  # first guesses at the weights
_MOST_CLASSES = 20  # the fit holds classes^2 numbers for each row
_LEAST_TRUST = 0.01  # below it the correction is not worth its pass over the nodes


class Refinement(torch.nn.Module):
    """ln q + a ln q + s_k (ln q - its mean over the classes) + b_k + sum_j c_j max(q - knot_j, 0)."""

    power: Tensor  # a
    scale: Tensor  # s
    shift: Tensor  # b
    bends: Tensor  # c

    def __init__(self, classes: int) -> None:
        super().__init__()
        for name, size in {"power": 1, "scale": classes, "shift": classes, "bends": len(_KNOTS)}.items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self, posterior: Tensor, support: Tensor | float = 1.0) -> Tensor:
        if not self.power.any():
            return posterior
        log_probs, probs = floored(posterior), posterior.exp()
        change = self.power * log_probs + self.scale * _centred(log_probs) + self.shift
        for bend, knot in zip(self.bends, _KNOTS, strict=True):
            change.addcmul_(bend, (probs - knot).clamp_(min=0))
        return change.mul_(support).add_(posterior).log_softmax(1)

    def fit(self, posterior: Tensor, targets: Targets) -> None:
        if not len(targets.labels.unique()) == posterior.shape[1] <= _MOST_CLASSES:
            return
        log_probs, probs = floored(posterior), posterior.exp()
        # About its usual value, a class's scale is no shift in disguise.
        usual = targets.mean(_centred(log_probs))
        centred, classes = _centred(log_probs) - usual, torch.eye(len(usual), device=usual.device)
        groups = [
            Group([log_probs], _SCALE_SIZE),
            Group([centred * only for only in classes], _SCALE_SIZE),
            Group([(probs - knot).clamp(min=0) for knot in _KNOTS], _BEND_SIZE),
        ]
        weights, trust = stack(posterior, groups, targets, _SHIFT_SIZE)
        if trust > _LEAST_TRUST:
            self.power[:], self.scale[:], self.bends[:], shift = (trust * each for each in weights)
            self.shift[:] = shift - self.scale * usual
            self._shrink(self(posterior), targets, float(trust) * sum(map(len, weights)))

    def _shrink(self, fitted: Tensor, targets: Targets, count: float) -> None:
        """A second fit to the same rows is too sure of itself, so it is drawn towards the class shares.

        By chance, each of `count` weights adds about 1 to the likelihood-ratio statistic against those.
        """
        rows = targets.mean(fitted.exp()).log().expand_as(fitted)
        statistic = max(2 * (targets.nll(rows.T) - targets.nll(fitted.T)), 0)
        kept = statistic / (statistic + count)
        for each in (self.scale, self.bends):
            each.mul_(kept)
        self.power.add_(1).mul_(kept).sub_(1)
        self.shift.lerp_(rows[0], 1 - kept)


def _centred(log_probs: Tensor) -> Tensor:
    return log_probs - log_probs.mean(1, keepdim=True)
