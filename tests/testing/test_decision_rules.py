"""Each check for decision rules catches the fault that it is for."""

import pytest
import torch

import calkit
from calkit.rules import Certificate
from calkit_plugins.rules.abstain import Abstain
from calkit_plugins.rules.sets import Sets


class Credulous(Sets):
    """Trusts the probabilities."""

    def certify(self, candidates, sample):
        return Certificate({"score": torch.tensor([-0.3])}, "")


class Hasty(Abstain):
    """Promises more than it tests."""

    @property
    def promise(self):
        return {"error": 0.02, "confidence": 0.9}


class Forgetful(Abstain):
    def choose(self, candidates, thresholds):
        return candidates.confidence >= getattr(self, "kept", 2)

    def certify(self, candidates, sample):
        self.kept = 0.5
        return super().certify(candidates, sample)


def choosing(change):
    class Faulty(Sets):
        def choose(self, candidates, thresholds):
            return change(candidates, super().choose(candidates, thresholds))

    return Faulty


@pytest.mark.parametrize(
    ("factory", "broken"),
    [
        (Credulous, {"too few labels", "keeps its promise"}),
        (Hasty, {"keeps its promise"}),
        (Forgetful, {"save and load"}),
        (choosing(lambda _, chosen: chosen.float()), {"shapes"}),
        (choosing(lambda _, chosen: chosen | (torch.rand(chosen.shape) < 0.1)), {"repeatable"}),
        (
            choosing(lambda candidates, chosen: chosen | (candidates.probs.mul_(0.5) > 1)),
            {"inputs untouched"},
        ),
    ],
)
def test_a_fault_is_found(factory, broken):
    with pytest.raises(calkit.testing.ConformanceError) as caught:
        calkit.testing.check_rule(factory)
    assert broken <= {failure.rule for failure in caught.value.failures}
