"""The sizes and schedules of the GETS paper's classifiers."""

from typing import Any

_OTHER: dict[str, Any] = {
    **{"hidden": 64, "layers": 2, "batch_norm": False, "dropout": 0.5, "standardize": False},
    **{"lr": 0.01, "weight_decay": 1e-4, "max_epochs": 200, "patience": 50},
}
_NARROW = _OTHER | {"hidden": 16, "weight_decay": 5e-4, "patience": None}
_WIDE = _OTHER | {"dropout": 0.8, "weight_decay": 1e-3}
_ARXIV = _OTHER | {"hidden": 256, "weight_decay": 0.0, "patience": None, "batch_norm": True}
_WIDE_GRAPHS = ("computers", "photo", "cs", "physics", "cora-full")
_BASELINE = {
    **dict.fromkeys(("cora", "pubmed", "reddit"), _NARROW),
    **dict.fromkeys(_WIDE_GRAPHS, _WIDE),
    "citeseer": _NARROW | {"patience": 50},
    "ogbn-arxiv": _ARXIV,
}
# The released code trains other classifiers for GETS than for the methods that it is compared with.
_GETS = {
    **_BASELINE,
    **dict.fromkeys(_WIDE_GRAPHS, _WIDE | {"max_epochs": 100_000}),
    "citeseer": _NARROW,
    "ogbn-arxiv": _ARXIV | {"max_epochs": 500, "layers": 3},
}
PRESETS = {
    **{f"paper/{dataset}": options for dataset, options in _BASELINE.items()},
    **{f"paper/{dataset}/gets": options for dataset, options in _GETS.items()},
    "paper/other": _OTHER,
    "paper/featureless": _OTHER | {"weight_decay": 0.0},
}
