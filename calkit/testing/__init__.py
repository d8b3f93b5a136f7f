"""Checks that a plugin keeps its contract. docs/reference.md lists the rules."""

from calkit.testing.checking import (
    check_calibrator,
    check_classifier,
    check_dataset,
    check_expert,
    check_gate,
    check_loss,
    check_rule,
)
from calkit.testing.rules import ConformanceError, Failure

__all__ = [
    "ConformanceError",
    "Failure",
    "check_calibrator",
    "check_classifier",
    "check_dataset",
    "check_expert",
    "check_gate",
    "check_loss",
    "check_rule",
]
