"""What each score is called, and how to read it."""

from typing import Literal, NamedTuple


class Score(NamedTuple):
    title: str
    percent: bool = True
    """Whether tables show it times 100. `evaluate` always returns fractions."""
    better: Literal["lower", "higher"] | None = "lower"
    floor: str | None = None
    """The key of its noise floor."""


SCORES = {
    "accuracy": Score("accuracy", better="higher"),
    "map": Score("mAP", better="higher"),
    "nll": Score("NLL", percent=False),
    "brier": Score("Brier", percent=False),
    "auroc": Score("AUROC", better="higher"),
    "ece": Score("ECE", floor="ece_floor"),
    "ece_floor": Score("ECE floor", better=None),
    "ece_degree": Score("degree ECE", floor="ece_degree_floor"),
    "ece_degree_floor": Score("degree ECE floor", better=None),
    "ece_width": Score("equal-width ECE", floor="ece_width_floor"),
    "ece_width_floor": Score("equal-width ECE floor", better=None),
    "ece_smooth": Score("smooth ECE"),
    "ece_classwise": Score("classwise ECE"),
    "mce": Score("MCE"),
    "var_ece": Score("VarECE", percent=False),
}
