"""From a posterior to the nearest probabilities in which the classifier's own answer stays on top."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LEAD = 1e-3  # in nats: far more than rounding can undo
_RAMP = 4


def keep_answers(log_probs: Tensor, answer: Tensor, tie: Tensor | float) -> Tensor:
    """Where `answer` [rows, 1] trails, it is pooled with the classes above it, which costs the least NLL.

    Those rows are then right less often than their confidence says. Rows where it leads by less than `tie`
    nats are pooled as well, and being right more often, they make up for it.
    """
    own = log_probs.gather(1, answer)
    runner_up, rival = log_probs.scatter(1, answer, -torch.inf).max(1, keepdim=True)
    lead = own - runner_up
    lead, both = lead.minimum(_RAMP * (lead - tie).clamp(min=0)), own.logaddexp(runner_up)
    kept = log_probs.scatter(1, answer, both + logsigmoid(lead)).scatter_(1, rival, both + logsigmoid(-lead))
    close = lead[:, 0] < _LEAD
    return kept.index_put_((close,), _pooled(kept[close], answer[close]))


def _pooled(log_probs: Tensor, answer: Tensor) -> Tensor:
    """The answer's level is the largest mean of its own probability and those of its first few rivals."""
    ranked = log_probs.scatter(1, answer, torch.inf).argsort(1, descending=True)
    sums = log_probs.gather(1, ranked).exp().cumsum(1)
    level = (sums / torch.arange(1, sums.shape[1] + 1, device=sums.device)).amax(1, keepdim=True).log()
    return log_probs.minimum(level).scatter_(1, answer, level + _LEAD)


def fit_tie(log_probs: Tensor, answer: Tensor) -> float:
    """The `tie` that takes back half of the confidence that pooling adds. The rest would cost more NLL."""

    def added(tie: float) -> float:
        kept = keep_answers(log_probs, answer, tie)
        return float((kept.gather(1, answer).exp() - log_probs.gather(1, answer).exp()).mean())

    target, low, high = added(0) / 2, 0.0, 2.0
    for _ in range(6 if target > _LEAD else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if added(middle) > target else (low, middle)
    return low
