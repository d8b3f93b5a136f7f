"""From a posterior to the nearest probabilities in which the classifier's own answer stays on top."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from calkit_plugins.evidence.stacking import Targets

_LEAST_LEAD = 1e-3  # in nats: far more than rounding can undo
ROOM = 0.05  # in nats: the leads over which pooled rows are spread, in the order of their posterior
_HALF_WAY = (
    2  # the posterior log-odds at which a pooled row is half way from the middle to an end of that room
)
_RAMP = 4  # how much faster than the posterior's the lead grows beyond `tie`
_LARGEST_TIE, _HALVINGS, _NEGLIGIBLE = 2.0, 6, 1e-3


def keep_answers(
    log_probs: Tensor, answer: Tensor, tie: Tensor | float, room: Tensor | float = ROOM
) -> Tensor:
    """Where `answer` [rows, 1] trails, it is pooled with the classes above it, which costs the least NLL.

    Those rows are then right less often than their confidence says. Rows where it leads by less than `tie`
    nats are pooled as well, and being right more often, they make up for it. Every row keeps a lead
    of up to `room` that rises with its posterior, so no two are tied.
    """
    own = log_probs.gather(1, answer)
    runner_up, rival = log_probs.scatter(1, answer, -torch.inf).max(1, keepdim=True)
    lead, both = own - runner_up, own.logaddexp(runner_up)
    odds = own - log_probs.scatter(1, answer, -torch.inf).logsumexp(1, keepdim=True)
    least = _LEAST_LEAD + room * (1 + odds / (_HALF_WAY + odds.abs())) / 2
    lead = lead.minimum(_RAMP * (lead - tie)).maximum(least)
    kept = log_probs.scatter(1, answer, both + logsigmoid(lead)).scatter_(1, rival, both + logsigmoid(-lead))
    close = (lead <= least)[:, 0]
    start = torch.where(own < runner_up, log_probs, kept)[close]
    return kept.index_put_((close,), _pooled(start, answer[close], least[close]))


def _pooled(log_probs: Tensor, answer: Tensor, lead: Tensor) -> Tensor:
    """The answer shares its probability with its first few rivals, as many as give them the highest level."""
    ranked = log_probs.scatter(1, answer, torch.inf).argsort(1, descending=True)
    sums = log_probs.gather(1, ranked).exp().cumsum(1)
    level = (
        (sums / (torch.arange(sums.shape[1], device=sums.device) + lead.exp())).amax(1, keepdim=True).log()
    )
    return log_probs.minimum(level).scatter_(1, answer, level + lead)


def fit_tie(log_probs: Tensor, answer: Tensor, targets: Targets) -> float:
    """The `tie` that takes back half of the confidence that pooling adds. The rest would cost more NLL."""

    def added(tie: float) -> float:
        kept = keep_answers(log_probs, answer, tie)
        return float(targets.mean(kept.gather(1, answer).exp() - log_probs.gather(1, answer).exp()))

    target, low, high = added(0) / 2, 0.0, _LARGEST_TIE
    for _ in range(_HALVINGS if target > _NEGLIGIBLE else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if added(middle) > target else (low, middle)
    return low
