"""The one pass over a table of predictions that most scores need."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calkit.metrics.bins import Flags, Floats, weighted
from calkit.ops.backend import extension, launch, runs_natively

# A probability of exactly 0 for the true class costs 87.3 nats, not infinity.
_SMALLEST = torch.finfo(torch.float32).tiny
_BLOCK = 1 << 16


class ScoredRows(NamedTuple):
    confidence: Floats
    right: Flags
    """Whether the first class of the largest probability is the label."""
    total_nll: float
    total_brier: float
    ends: tuple[float, float] | None = None
    """The least and the largest entry, from the kernel alone. They leave out any NaN."""


def blocks_of(
    table: Tensor, labels: Tensor, weights: Floats | None
) -> Iterator[tuple[Tensor, Tensor, Floats | None]]:
    """The rows, their labels and their weights, in parts that stay in the cache."""
    step = max(_BLOCK // table.shape[1], 1)
    for start in range(0, len(table), step):
        part = slice(start, start + step)
        yield table[part], labels[part], None if weights is None else weights[part]


def score_rows(table: Tensor, is_logits: bool, labels: Tensor, weights: Floats | None = None) -> ScoredRows:
    """Scores logits or probabilities on the CPU, against checked labels. The kernel takes no weights."""
    if weights is None and table.dtype == torch.float32 and runs_natively(table):
        arguments = table.contiguous(), is_logits, labels.contiguous()
        return ScoredRows(*extension.module.score_rows(*arguments, launch(table)))
    parts = [_portable(*block, is_logits) for block in blocks_of(table, labels, weights)]
    confidence, right, nll, brier, _ = zip(*parts, strict=True)
    return ScoredRows(np.concatenate(confidence), np.concatenate(right), sum(nll), sum(brier))


def _portable(block: Tensor, labels: Tensor, weights: Floats | None, is_logits: bool) -> ScoredRows:
    # With the classes first, a sum over them adds whole vectors.
    values, at_label = block.T.contiguous().double(), labels[None]
    if is_logits:
        values = values - values.amax(0)
        odds = values.exp()
        total = odds.sum(0)
        probs, nll = odds.div_(total), total.log() - values.gather(0, at_label)
    else:
        probs, nll = values, -values.gather(0, at_label).clamp(min=_SMALLEST).log()
    scaled = probs if weights is None else probs * torch.from_numpy(weights)
    weight = len(labels) if weights is None else weights.sum()
    brier = scaled.ravel() @ probs.ravel() - 2 * scaled.gather(0, at_label).sum() + weight
    right = block.numpy().argmax(1) == labels.numpy()
    return ScoredRows(probs.amax(0).numpy(), right, weighted(nll.numpy(), weights).sum(), brier.item())
