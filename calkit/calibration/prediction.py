"""One application of a calibrator, in each of the forms that users ask for."""

from functools import cached_property

import torch
from torch import Tensor

from calkit.task import Task

_ROUNDING = 1e-6  # relative: a few steps of float32


class Prediction:
    """`details` has tensors with a row per node: the module's "logits", and whatever else it records."""

    def __init__(
        self, task: Task, uncalibrated: Tensor, details: dict[str, Tensor], prior: Tensor | None = None
    ) -> None:
        self.prior = prior  # the class shares that were given or estimated
        # `uncalibrated` is the caller's, and may have changed by the time that a property is read.
        self.task, self.details, self.multilabel = task, details, task.multilabel
        self._output = details["logits"].to(uncalibrated.dtype)
        # The classifier's own class for each node, or its 0 or 1 for each label.
        self.answers = task.answers(uncalibrated)

    @cached_property
    def logits(self) -> Tensor:
        return self._with_close_winners_kept(self._output)

    @cached_property
    def probs(self) -> Tensor:
        """None of them is 0."""
        return self._with_close_winners_kept(self.task.probs(self._output))

    @cached_property
    def changed(self) -> Tensor:
        """Where the calibrated prediction is not the classifier's own answer."""
        return self.task.answers(self.logits) != self.answers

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
        if self.multilabel:
            return values
        rows = (self.task.answers(values) != self.answers).nonzero()[:, 0]
        if not len(rows):
            return values
        top, classes = values[rows].amax(1), self.answers[rows]
        close = top - values[rows, classes] <= _ROUNDING * top.abs()
        if not close.any():
            return values
        lead = top[close].nextafter(top.new_tensor(torch.inf))
        return values.index_put((rows[close], classes[close]), lead)
