"""Flags the nodes that are likeliest to be of one class, at a guaranteed precision or recall."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import calkit
from calkit.rules import Candidates, Certificate, Form, Sample, Share
from calkit_plugins.rules.risk import Test, lowest_threshold, percent, shortfall


class Flag(calkit.Rule):
    """Flags as many nodes of the class `positive` as a `precision` allows, or as few as a `recall` needs."""

    precision: Share | None = None
    recall: Share | None = None
    confidence: Share = 0.9
    positive: int | str = 1

    form: ClassVar[Form] = "flags"
    example_options: ClassVar = {"precision": 0.8}

    def validate(self) -> None:
        if (self.precision is None) == (self.recall is None):
            raise calkit.InputError(
                "flag needs exactly one of precision and recall, as in flag:precision=0.8."
            )

    @property
    def promise(self) -> dict[str, float]:
        goals = {"precision": self.precision, "recall": self.recall, "confidence": self.confidence}
        return {name: value for name, value in goals.items() if value is not None}

    @property
    def per_class(self) -> bool:
        return self.recall is not None

    def flagged_class(self, candidates: Candidates) -> int:
        return candidates.column(self.positive)

    def certify(self, candidates: Candidates, sample: Sample) -> Certificate:
        column = self.flagged_class(candidates)
        labels = sample.labels[:, column] if candidates.multilabel else (sample.labels == column).long()
        known = replace(sample, rows=sample.rows[labels >= 0], labels=labels[labels >= 0])
        probs = candidates.precise_probs[:, column]
        (score, goal), _ = self.promise.items()
        test = Test.of(1 - goal, self.confidence, known)
        if score == "precision":
            least, needed = lowest_threshold(probs, known, known.labels == 0, test)
        else:
            least, needed = _highest_threshold(probs, known, test)
        thresholds = {"probability": torch.tensor(least, dtype=torch.float64)}
        promise = f"a {score} of at least {percent(goal)} with {percent(self.confidence)} confidence"
        if math.isinf(least):
            summary = (
                f"These labels cannot certify {promise}, so {'no' if least > 0 else 'every'} node is flagged."
            )
            return Certificate(thresholds, f"{summary} {shortfall(len(known), needed)}", False, needed)
        name = candidates.class_names[column]
        return Certificate(thresholds, f"Flagging where P({name}) is {least:.6g} or more has {promise}.")

    def choose(self, candidates: Candidates, thresholds: dict[str, Tensor]) -> Tensor:
        return candidates.precise_probs[:, self.flagged_class(candidates)] >= thresholds["probability"]


def _highest_threshold(probs: Tensor, sample: Sample, test: Test) -> tuple[float, int | None]:
    """It misses as many of the held-out positives as the test allows; with too few of them it is -inf."""
    positives = np.sort(probs[sample.rows[sample.labels == 1]].cpu().numpy())
    passed = test.passes(np.arange(len(positives)), np.array(len(positives)))
    if missed := int(np.append(passed, False).argmin()):
        return float(positives[missed - 1]), None
    share = len(positives) / len(sample) if len(positives) else float(probs[sample.reference].mean())
    return -math.inf, max(math.ceil(test.fewest / share), len(sample) + 1)


@calkit.hookimpl
def calkit_rules() -> dict[str, Any]:
    return {"flag": Flag}
