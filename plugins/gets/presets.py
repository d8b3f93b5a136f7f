"""The released code's settings for each of the GETS paper's graphs."""

_SETTINGS = ("lr", "weight_decay", "hidden", "dropout", "k", "feature_width", "structure_width", "balance")
_RELEASED = {
    "cora": (0.001, 0, 16, 0.5, 2, 16, 16, 1),
    "citeseer": (0.1, 0.01, 16, 0.2, 2, 32, 64, 1),
    "pubmed": (0.1, 0, 16, 0.8, 1, 64, 64, 1),
    "photo": (0.1, 0.001, 32, 0.8, 2, 64, 32, 0.1),
    "computers": (0.1, 0, 16, 0.8, 2, 64, 16, 1),
    "cs": (0.1, 0, 16, 0.8, 1, 64, 32, 1),
    "physics": (0.1, 0.001, 16, 0.2, 1, 64, 64, 1),
    "cora-full": (0.1, 0, 16, 0.8, 1, 64, 16, 1),
    "ogbn-arxiv": (0.1, 0.01, 16, 0.2, 2, 64, 64, 1),
    "reddit": (0.01, 0.001, 64, 0.8, 2, 64, 32, 1),
}
SEVEN_COMBINATIONS = (
    *("logits", "features", "structure"),
    *("logits+features", "features+structure", "logits+structure", "logits+features+structure"),
)
PRESETS = {
    f"paper/{dataset}": dict(zip(_SETTINGS, values, strict=True)) for dataset, values in _RELEASED.items()
}
