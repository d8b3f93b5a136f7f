"""Sizes and schedules: the GETS paper's for its ten graphs, and one default for all others."""

from dataclasses import dataclass, replace

from calkit.errors import InputError, suggest

CLASSIFIERS = ("gcn", "gat", "gin")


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


def settings_for(
    name: str, dataset: str | None, protocol: str, paper_config: str, featureless: bool
) -> Settings:
    _require_choice("classifier", name, CLASSIFIERS)
    _require_choice("protocol", protocol, ("standard", "paper"))
    _require_choice("paper_config", paper_config, tuple(_PAPER))
    if featureless:
        # A node's embedding gets a gradient of about 1 / nodes, which any weight decay would drown.
        return Settings(weight_decay=0.0)
    settings = _PAPER[paper_config].get(dataset or "", Settings(standardize=protocol == "standard"))
    if protocol == "standard" and name != "gcn":
        return replace(settings, hidden=max(settings.hidden, 64), dropout=0.6 if name == "gat" else 0.5)
    return settings


def _require_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(
            f"There is no {what} {value!r}: use {', '.join(choices)}.{suggest(str(value), choices)}"
        )
