"""Answers the most confident nodes, as many as a bound on their error rate allows."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

import calkit
from calkit.rules import Candidates, Certificate, Form, Sample, Share
from calkit_plugins.rules.risk import Test, lowest_threshold, percent, shortfall


class Abstain(calkit.Rule):
    """Answers as many nodes as it can with an error rate of at most `max_error`.

    With several labels, an answer is wrong if any of them is.
    """

    max_error: Share = 0.05
    confidence: Share = 0.9

    form: ClassVar[Form] = "answers"

    @property
    def promise(self) -> dict[str, float]:
        return {"error": self.max_error, "confidence": self.confidence}

    def certify(self, candidates: Candidates, sample: Sample) -> Certificate:
        wrong = (candidates.answers[sample.rows] != sample.labels) & (sample.labels >= 0)
        wrong = wrong.any(1) if candidates.multilabel else wrong
        test = Test.of(self.max_error, self.confidence, sample)
        least, needed = lowest_threshold(candidates.confidence, sample, wrong, test)
        thresholds = {"probability": torch.tensor(least, dtype=torch.float64)}
        promise = (
            f"an error rate of at most {percent(self.max_error)} with {percent(self.confidence)} confidence"
        )
        if math.isinf(least):
            summary = f"These labels cannot certify {promise}, so no node is answered."
            return Certificate(thresholds, f"{summary} {shortfall(len(sample), needed)}", False, needed)
        return Certificate(thresholds, f"Answers with a probability of {least:.6g} or more have {promise}.")

    def choose(self, candidates: Candidates, thresholds: dict[str, Tensor]) -> Tensor:
        return candidates.confidence >= thresholds["probability"]


@calkit.hookimpl
def calkit_rules() -> dict[str, Any]:
    return {"abstain": Abstain}
