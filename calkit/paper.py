"""The names under which the GETS paper's settings are filed."""

from typing import Any

PROTOCOLS = ("standard", "paper")
PAPER_DATASETS = (
    *("cora", "citeseer", "pubmed", "photo", "computers", "cs", "physics"),
    *("cora-full", "ogbn-arxiv", "reddit"),
)


def paper_presets(**options: Any) -> dict[str, dict[str, Any]]:
    """Presets for a method to which the released code gives the same options on every dataset."""
    return {f"paper/{dataset}": options for dataset in PAPER_DATASETS}


def is_released(preset: str | None) -> bool:
    """Whether a preset asks for the behaviour of the authors' released code. Others only set options."""
    return (preset or "").startswith("paper/")
