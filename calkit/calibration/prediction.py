"""One application of a calibrator, in each of the forms that users ask for."""

from functools import cached_property

import torch
from torch import Tensor


class Prediction:
    """`details` has tensors with a row per node: the module's "logits", and whatever else it records."""

    def __init__(self, uncalibrated: Tensor, details: dict[str, Tensor], multilabel: bool) -> None:
        # `uncalibrated` is the caller's, and may have changed by the time that a property is read.
        self.details, self.multilabel = details, multilabel
        self._output = details["logits"].to(uncalibrated.dtype)
        # The classifier's own class for each node, or its 0 or 1 for each label.
        self.answers = (uncalibrated > 0).long() if multilabel else _argmax(uncalibrated)

    @cached_property
    def logits(self) -> Tensor:
        return self._output if self.multilabel else self._with_close_winners_kept(self._output)

    @cached_property
    def probs(self) -> Tensor:
        """None of them is 0."""
        limits = torch.finfo(self._output.dtype)
        if self.multilabel:
            return self._output.sigmoid().clamp_(limits.tiny, 1 - limits.eps / 2)
        return self._with_close_winners_kept(self._output.softmax(1).clamp_(min=limits.tiny))

    @cached_property
    def confidence(self) -> Tensor:
        """The probability that the classifier's own answer is right, for each node (and label)."""
        if "confidence" in self.details:
            return self.details["confidence"].to(self._output.dtype)
        if self.multilabel:
            return torch.where(self.answers == 1, self._output, -self._output).sigmoid()
        return self.probs.gather(1, self.answers[:, None])[:, 0]

    def _with_close_winners_kept(self, values: Tensor) -> Tensor:
        """Where rounding alone has cost the classifier's class its lead, gives the lead back."""
        rows = (_argmax(values) != self.answers).nonzero()[:, 0]
        if not len(rows):
            return values
        top, classes = values[rows].amax(1), self.answers[rows]
        close = top - values[rows, classes] <= 1e-6 * top.abs()
        if not close.any():
            return values
        lead = top[close].nextafter(top.new_tensor(torch.inf))
        return values.index_put((rows[close], classes[close]), lead)


def _argmax(values: Tensor) -> Tensor:
    # NumPy's is vectorised, and torch's is not on a CPU.
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)
