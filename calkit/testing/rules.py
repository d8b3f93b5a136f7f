"""A rule is a small named check with the way to mend its failure."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from calkit.errors import CalibrationWarning
from calkit.registry import Registry
from calkit.registry.entries import Entry
from calkit.registry.plugin_errors import describe_error
from calkit.utils.torch_state import seeded

CPU = torch.device("cpu")

FIXES = {
    "runs": "Mend that error; the other rules need the plugin to run.",
    "finite": "Clamp what you divide by or take a root or logarithm of, and use log_softmax. "
    "Logits can be all equal, or hundreds apart.",
    "isolated nodes": "A degree can be 0 or the same everywhere, so clamp what you divide by.",
    "sparse features": "graph.features can be a calkit.Csr. Use calkit.nn.features_input, "
    "calkit.ops.linear or .to_dense().",
    "gradients": "Remove what is unused or make it a buffer; keep detach, argmax and NumPy off its path.",
    "no late parameters": "Create every parameter and buffer in __init__, with sizes from `shapes`.",
    "inputs untouched": "Replace in-place operations (x -= m, relu_, inplace=True) by ones that make a copy.",
    "repeatable": "Use dropout and noise only if self.training, and draw from torch's global generator.",
    "replayable": "A replay repeats tensor operations and nothing else. Keep counters in buffers, "
    "use torch.where for `if`, or drop replayable = True.",
    "save and load": "Keep all state in parameters and buffers, layers in a ModuleList, and what comes from "
    "the graph in graph.cached(function), not on self (as PyG's cached=True does).",
}


@dataclass(frozen=True)
class Subject:
    """What is being checked."""

    registry: Registry
    entry: Entry
    options: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.entry.kind} {self.entry.name} (plugin {self.entry.origin})"


@dataclass(frozen=True)
class Rule:
    name: str
    check: Callable[[Any], None]
    fix: str


@dataclass(frozen=True)
class Failure:
    subject: str
    rule: str
    problem: str
    fix: str
    error: BaseException

    def __str__(self) -> str:
        return f"The {self.subject} breaks the rule '{self.rule}'.\n  {self.problem}\n  Fix: {self.fix}"


class ConformanceError(AssertionError):
    """A plugin breaks its contract. `failures` has one item for each rule that it breaks."""

    def __init__(self, failures: list[Failure]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        return "\n".join(map(str, self.failures))


class Broken(Exception):
    """What a rule's check raises."""


class Rules(list[Rule]):
    def add(self, name: str, fix: str | None = None) -> Callable[[Callable[[Any], None]], None]:
        return lambda check: self.append(Rule(name, check, fix or FIXES[name]))


def failures_of(subject: Subject, rules: Sequence[Rule]) -> list[Failure]:
    failures: list[Failure] = []
    for rule in rules:
        try:
            with seeded(0, CPU), torch.enable_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", CalibrationWarning)
                rule.check(subject)
        except Exception as error:
            is_finding = isinstance(error, Broken)
            # A plugin that cannot be used at all makes the other checks crash, which says nothing new.
            if is_finding or not any(failure.rule in ("runs", "shapes") for failure in failures):
                problem = [
                    *getattr(error, "__notes__", ()),
                    str(error) if is_finding else describe_error(error),
                ]
                failures.append(Failure(str(subject), rule.name, " ".join(problem), rule.fix, error))
    return failures
