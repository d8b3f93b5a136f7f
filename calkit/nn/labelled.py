"""What every loss starts from: log-probabilities, their labels, and which labels are known."""

import torch
from torch import Tensor
from torch.nn import functional

from calkit.errors import InputError


class LabelledBatch:
    """Logits and labels in the one form that serves multi-class and multi-label losses alike.

    Each label of a multi-label task becomes a problem of two classes, so `log_probs` is [N, K] or
    [N, L, 2], and `labels` and `known` have its shape without the last axis. A missing label
    (negative or NaN) reads as class 0 and is left out by `mean`. `weights` has one number for each row.
    Nothing here waits for a GPU.
    """

    def __init__(
        self, logits: Tensor, labels: Tensor, multilabel: bool = False, weights: Tensor | None = None
    ) -> None:
        logits, labels = _aligned(logits, labels, multilabel)
        if multilabel:
            self.log_probs = functional.logsigmoid(torch.stack([-logits, logits], dim=-1))
        else:
            self.log_probs = logits.log_softmax(dim=-1)
        self.known = labels >= 0
        self.weights = None if weights is None else self.known * weights.view(-1, *[1] * (labels.ndim - 1))
        self.labels = torch.where(self.known, labels, 0).long()
        if labels.is_cpu:
            _require_classes(labels, self.labels, self.log_probs.shape[-1])

    @property
    def log_likelihood(self) -> Tensor:
        """ln p of each true class."""
        return self.log_probs.gather(-1, self.labels[..., None])[..., 0]

    def mean(self, values: Tensor) -> Tensor:
        """The mean of one value per label over the known labels; 0 if none is known."""
        if self.weights is not None:
            total = self.weights.sum()
            return (torch.where(self.known, values, 0) * self.weights).sum() / total.where(total > 0, 1)
        return torch.where(self.known, values, 0).sum() / self.known.sum().clamp(min=1)


def _aligned(logits: Tensor, labels: Tensor, multilabel: bool) -> tuple[Tensor, Tensor]:
    for name, value in (("logits", logits), ("labels", labels)):
        if not isinstance(value, Tensor):
            raise InputError(f"A loss takes {name} as a torch.Tensor, not as {type(value).__name__}.")
    if logits.ndim not in (1, 2):
        raise InputError(f"logits must have the shape [items, classes], but it has {list(logits.shape)}.")
    logits = logits if logits.dtype == torch.float64 else logits.float()
    logits = logits if logits.ndim == 2 else logits[:, None]
    came = list(labels.shape)
    if multilabel:
        labels = labels[:, None] if labels.ndim == 1 else labels
    else:
        labels = labels.squeeze(1) if labels.ndim == 2 else labels
        logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    needed = logits.shape if multilabel else logits.shape[:1]
    if labels.shape != needed:
        hint = " For several labels per item, create the loss with multilabel=True."
        hint = hint if labels.shape == logits.shape else ""
        raise InputError(f"labels has the shape {came}, but {list(needed)} is needed.{hint}")
    return logits, labels


def _require_classes(given: Tensor, labels: Tensor, classes: int) -> None:
    wrong = labels >= classes
    if given.is_floating_point():
        wrong |= given > labels
    if wrong.any():
        raise InputError(
            f"labels has {given[wrong][0].item():g}, but a label is a whole number "
            f"from 0 to {classes - 1}, or -1 where it is missing."
        )
