"""GATS with the paper's preset, beside the same model on plain DGL and plain PyG."""

from collections.abc import Iterator
from functools import partial

import torch

import calkit
from benchmarks.dgl_process import with_dgl_apart
from benchmarks.harness import Case, Contest
from benchmarks.inputs import job, preset_for, size_of
from benchmarks.plain import gats

# About as many as the preset runs before it stops; fewer where the peers take seconds for ten.
EPOCHS = {"cora": 130, "pubmed": 200, "computers": 100, "mostly hubs": 20, "generated-arxiv": 20}


def whole_fit(name: str, tuned: bool) -> Contest:
    """Both sides train from the same weights, and must end at the same probabilities."""
    data, options = job(name), {"preset": preset_for(name), "max_epochs": EPOCHS[name], "patience": None}
    start = data.fit(calkit.calibrator("gats", **options | {"max_epochs": 1, "lr": 1e-12})).module
    weights = {name: weight.detach() for name, weight in start.named_parameters()}

    def agree(model: calkit.Calibrator, theirs: torch.Tensor) -> None:
        torch.testing.assert_close(model.predict_proba(data.graph, data.logits), theirs, rtol=0, atol=1e-2)

    peers = {
        label: partial(gats.whole_fit, edges(data.graph), data, weights, tuned, EPOCHS[name])
        for label, edges in gats.EDGES.items()
    }
    return Contest(lambda: data.fit(calkit.calibrator("gats", **options)), with_dgl_apart(peers), agree)


def cases() -> Iterator[Case]:
    for name, epochs in EPOCHS.items():
        yield Case(
            "GATS, whole fit", f"{name}, {epochs} epochs", partial(whole_fit, name, False), 10, size_of(name)
        )
    what = "GATS, whole fit, against peers that compute its constants once"
    for name in ("cora", "pubmed", "computers"):
        yield Case(
            what, f"{name}, {EPOCHS[name]} epochs", partial(whole_fit, name, True), None, size_of(name)
        )
