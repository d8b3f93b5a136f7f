"""A temperature and a shift for each class, each used only as far as the labels support it."""

import math

from torch import Tensor

from calkit_plugins.evidence.stacking import Group, Targets, stack

_SCALE_SIZE, _SHIFT_SIZE = 0.5, 0.5  # first guesses, in nats
_LOG_TEMPERATURE_SIZE, _ODDS_ON_ONE = 0.6, 3
_MOST_CLASSES = 1000  # beyond it a class has too few rows for a shift, and Newton's step gets slow
_LEAST_SCALE = 1e-3  # of temperature scaling's, so that the classifier's ranking is never reversed


def fit_rescaling(logits: Tensor, targets: Targets, best_temperature: float) -> tuple[float, Tensor]:
    """T and b of softmax(z / T + b). `best_temperature` has the least NLL without b."""
    temperature = _cautious(
        best_temperature, targets.nll(logits.T) - targets.nll(logits.T / best_temperature)
    )
    if logits.shape[1] > _MOST_CLASSES:
        return temperature, logits.new_zeros(logits.shape[1])
    # Centred on each class's usual logit, the scale is no shift in disguise.
    centred = logits - logits.mean(1, keepdim=True)
    usual = targets.mean(centred)
    spread = float(targets.mean((centred - usual).square().mean(1))) ** 0.5 or 1.0
    column = Group([(centred - usual) / spread], _SCALE_SIZE)
    (weight, shift), trust = stack((logits / temperature).log_softmax(1), [column], targets, _SHIFT_SIZE)
    change = max(float(trust * weight) / spread, (_LEAST_SCALE - 1) / temperature)
    return 1 / (1 / temperature + change), trust.float() * shift - change * usual


def _cautious(best: float, gain: float) -> float:
    """On twenty rows the best temperature is mostly noise, and worse than none, so it is drawn towards 1.

    T is either 1 or log-normal beforehand, and the NLL, which `best` lowers by `gain`, a parabola in ln T.
    """
    if best == 1 or gain <= 0:
        return 1.0
    curvature = 2 * gain / math.log(best) ** 2
    information = curvature * _LOG_TEMPERATURE_SIZE**2  # the labels', over the prior's
    share = information / (1 + information)
    belief = 1 / (1 + _ODDS_ON_ONE * math.exp(math.log1p(information) / 2 - share * gain))
    # A first estimate that is far from 0 shows that the prior was too narrow.
    information += curvature * (belief * share * math.log(best)) ** 2
    return best ** (belief * information / (1 + information))
