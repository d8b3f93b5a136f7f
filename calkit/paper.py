"""The names under which the GETS paper's settings are filed."""

from typing import Any

PROTOCOLS = ("standard", "paper")
# Nodes, features and classes, as published.
PAPER_SIZES = {
    "cora": (2_708, 1_433, 7),
    "citeseer": (3_327, 3_703, 6),
    "pubmed": (19_717, 500, 3),
    "photo": (7_650, 745, 8),
    "computers": (13_752, 767, 10),
    "cs": (18_333, 6_805, 15),
    "physics": (34_493, 8_415, 5),
    "cora-full": (19_793, 8_710, 70),
    "ogbn-arxiv": (169_343, 128, 40),
    "reddit": (232_965, 602, 41),
}
PAPER_DATASETS = tuple(PAPER_SIZES)


def paper_presets(**options: Any) -> dict[str, dict[str, Any]]:
    """Presets for a method to which the released code gives the same options on every dataset."""
    return {f"paper/{dataset}": options for dataset in PAPER_DATASETS}


def is_released(preset: str | None) -> bool:
    """Whether a preset asks for the behaviour of the authors' released code. Others only set options."""
    return (preset or "").startswith("paper/")
