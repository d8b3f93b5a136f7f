"""Moves probabilities from the class shares of the calibration nodes to those where they are applied.

    p'_k is proportional to p_k * prior_k / fitted_k        (Saerens et al. 2002)

That is right if each class looks as it did, and only its frequency has changed.
"""

from typing import Any

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.task import Task
from calkit.utils import checks

ESTIMATE = "estimate"
_LEAST_SHARE = 1e-12  # so that no probability is 0
_ENOUGH_ENTRIES = 1 << 22  # rows times classes, for an estimate
_MOST_STEPS, _SETTLED = 2000, 1e-6
_MOST_SHOWN = 8  # rates in a sentence


def read_prior(task: Task, prior: Any, columns: int) -> list[Tensor | None]:
    """The class shares for each part of the task; None where they are to be estimated."""
    if isinstance(prior, str):
        if prior != ESTIMATE:
            raise InputError(f"prior must be the class shares or {ESTIMATE!r}, but it is {prior!r}.")
        return [None] * len(task.part_sizes(columns))
    shares = checks.as_tensor(prior, "prior").cpu().double().flatten()
    if not ((shares >= 0) & (shares <= 1)).all():
        raise InputError(f"prior must hold shares from 0 to 1, but it is {shares.tolist()}.")
    if task.part_sizes(columns) == [2] * len(shares):  # the share of the positive class, for each part
        return list(torch.stack([1 - shares, shares], dim=1))
    if task.multilabel or len(shares) != columns:
        raise InputError(f"prior has {len(shares)} shares, but there are {columns} {task.columns}.")
    if abs(shares.sum() - 1) > 0.011:  # admits shares that were rounded to percent
        raise InputError(f"The shares in prior must sum to 1, but they sum to {shares.sum():.4g}.")
    return [shares / shares.sum()]


def base_rate(task: Task, shares: list[list[float]]) -> float | list[float]:
    """Each part's class `shares`, in the short form of a prior: of two classes, only the second's."""
    if task.multilabel:
        return [each[1] for each in shares]
    return shares[0][1] if len(shares[0]) == 2 else shares[0]


def base_rate_note(rates: float | list[float]) -> str:
    if isinstance(rates, list):
        shown = ", ".join(f"{100 * rate:.3g}%" for rate in rates[:_MOST_SHOWN])
        assumed = f"the base rates {shown}{' and so on' * (len(rates) > _MOST_SHOWN)}"
    else:
        assumed = f"a base rate of {100 * rates:.3g}%"
    return (
        f"The probabilities assume {assumed}, as among the calibration pairs. "
        "If the negatives were sampled, give the real rate as prior= (--prior) where you apply them."
    )


def estimate_prior(logits: Tensor, fitted: Tensor) -> Tensor:
    """The shares under which the predictions are likeliest, by expectation-maximisation.

    One imagined row with the `fitted` shares keeps every class above 0.
    """
    count = max(_ENOUGH_ENTRIES // logits.shape[1], 1)
    if len(logits) > count:
        logits = logits[torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))[:count]]
    ratios, shares = logits.cpu().double().softmax(1) / fitted, fitted
    for _ in range(_MOST_STEPS):
        before, shares = shares, (shares * ((1 / (ratios @ shares)) @ ratios) + fitted) / (len(ratios) + 1)
        if (shares / before).log().abs().max() < _SETTLED:
            break
    return shares


def moved(details: dict[str, Tensor], answers: Tensor, fitted: Tensor, prior: Tensor) -> dict[str, Tensor]:
    """A module's output under `prior`. `answers` are the classifier's own classes."""
    logits, own = details["logits"], answers[:, None]
    shift = (prior.clamp(min=_LEAST_SHARE) / fitted).log().to(logits)
    if "confidence" in details:
        others = logits.scatter(1, own, -torch.inf)
        change = shift[answers] - ((others + shift).logsumexp(1) - others.logsumexp(1))
        details = details | {"confidence": (details["confidence"].logit() + change).sigmoid()}
    return details | {"logits": logits + shift}
