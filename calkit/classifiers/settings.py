"""Sizes and schedules: the GETS paper's for its ten graphs, and each network's standard ones."""

from dataclasses import dataclass, replace

from calkit.errors import InputError, suggest

CLASSIFIERS = ("gcn", "gat", "gin", "sage", "appnp", "resgcn")


@dataclass(frozen=True)
class Settings:
    hidden: int = 64
    dropout: float = 0.5
    weight_decay: float = 1e-4
    epochs: int = 200
    patience: int | None = 50
    layers: int = 2
    batch_norm: bool = False
    lr: float = 0.01
    standardize: bool = False


_NARROW = Settings(hidden=16, weight_decay=5e-4, patience=None)
_WIDE = Settings(dropout=0.8, weight_decay=1e-3)
_ARXIV = Settings(hidden=256, weight_decay=0.0, patience=None, batch_norm=True)
_WIDE_GRAPHS = ("computers", "photo", "cs", "physics", "cora-full")
_BASELINE = {
    **dict.fromkeys(("cora", "pubmed", "reddit"), _NARROW),
    **dict.fromkeys(_WIDE_GRAPHS, _WIDE),
    "citeseer": replace(_NARROW, patience=50),
    "ogbn-arxiv": _ARXIV,
}
# The released code trains other classifiers for GETS than for the methods that it is compared with.
_GETS = {
    **_BASELINE,
    **dict.fromkeys(_WIDE_GRAPHS, replace(_WIDE, epochs=100_000)),
    "citeseer": _NARROW,
    "ogbn-arxiv": replace(_ARXIV, epochs=500, layers=3),
}
_PAPER = {"baseline": _BASELINE, "gets": _GETS}
_CONVERGED = Settings(epochs=1000, standardize=True)
_STANDARD = {
    **dict.fromkeys(("gcn", "appnp"), replace(_CONVERGED, lr=0.03, dropout=0.7, weight_decay=2e-5)),
    **dict.fromkeys(("sage", "resgcn"), replace(_CONVERGED, weight_decay=5e-4)),
    "gat": replace(_CONVERGED, dropout=0.6),
    "gin": _CONVERGED,
}


def settings_for(
    name: str, dataset: str | None, protocol: str, paper_config: str, featureless: bool
) -> Settings:
    _require_choice("classifier", name, CLASSIFIERS)
    _require_choice("protocol", protocol, ("standard", "paper"))
    _require_choice("paper_config", paper_config, tuple(_PAPER))
    if protocol == "paper" and name in ("gcn", "gat", "gin"):
        settings = Settings() if featureless else _PAPER[paper_config].get(dataset or "", Settings())
    else:
        settings = _STANDARD[name]
    # A node's embedding gets a gradient of about 1 / nodes, which any weight decay would drown.
    return replace(settings, weight_decay=0.0, standardize=False) if featureless else settings


def _require_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(
            f"There is no {what} {value!r}: use {', '.join(choices)}.{suggest(str(value), choices)}"
        )
