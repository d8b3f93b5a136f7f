"""GATS with the paper's preset, beside the same model on plain DGL and plain PyG."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import calkit
from benchmarks.harness import Case, Contest, Timed
from benchmarks.inputs import job, preset_for, size_of
from benchmarks.plain import gats, training

EPOCHS = {"cora": 200, "pubmed": 200, "computers": 100, "mostly hubs": 30, "generated-arxiv": 50}


def whole_fit(name: str, epochs: int) -> Contest:
    """Both sides train from the same weights, and must end at the same probabilities."""
    data, options = job(name), {"preset": preset_for(name), "max_epochs": epochs, "patience": None}
    start = data.fit(calkit.calibrator("gats", **options | {"max_epochs": 1, "lr": 1e-12})).module

    def fit_plain(attention: Any) -> Timed:
        model = gats.GATS(attention, data, start)
        seconds = sum(training.fit(model, data, epochs, lr=0.01, weight_decay=0.0))
        with torch.no_grad():
            return Timed(seconds, model()[0].softmax(1))

    def agree(model: calkit.Calibrator, theirs: torch.Tensor) -> None:
        torch.testing.assert_close(model.predict_proba(data.graph, data.logits), theirs, rtol=0, atol=1e-2)

    peers = {label: partial(fit_plain, attention(data)) for label, attention in gats.ATTENTIONS.items()}
    return Contest(lambda: data.fit(calkit.calibrator("gats", **options)), peers, agree)


def cases() -> Iterator[Case]:
    for name, epochs in EPOCHS.items():
        yield Case(
            "GATS, whole fit", f"{name}, {epochs} epochs", partial(whole_fit, name, epochs), 10, size_of(name)
        )
