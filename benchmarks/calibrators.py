"""GETS and CaGCN with the paper's presets, beside the same models on plain DGL and plain PyG."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

import calkit
from benchmarks.dgl_process import with_dgl_apart
from benchmarks.harness import Case, Contest, Timed, assert_close, now
from benchmarks.inputs import ODD_SHAPES, PAPER_GRAPHS, Job, job, preset_for, size_of
from benchmarks.plain import models, training
from benchmarks.plain.libraries import DGL, LIBRARIES, PyG


def epoch_seconds(model: Any, data: Job) -> float:
    """Fits `model`, and returns the median time from one training pass to the next."""
    stamps: list[float] = []
    model.regulariser = lambda *_: calkit.each_pass(lambda: stamps.append(now()))
    data.fit(model)
    return statistics.median(later - earlier for earlier, later in pairwise(stamps[3:]))


def _started(spec: str, name: str, data: Job, **options: Any) -> calkit.Calibrator:
    """After two steps no weight is zero and no two experts tie, so equal outputs mean equal models."""
    return data.fit(calkit.calibrator(spec, preset=preset_for(name), max_epochs=2, **options))


def _assert_mostly_close(ours: Tensor, theirs: Tensor) -> None:
    """Rounding may send a node with nearly tied scores to another expert."""
    differing = ((ours - theirs).abs().amax(1) > 1e-3).float().mean()
    assert differing < 1e-3, f"{differing:.1%} of the nodes differ"


def gets_epoch(
    name: str, libraries: dict[str, Callable[..., Any]] = LIBRARIES, device: str = "cpu", **options: Any
) -> Contest:
    data = job(name).to(device)
    start = _started("gets", name, data, **options)
    expected = start.predict_proba(data.graph, data.logits)
    ours, theirs = (
        (40, 20) if device != "cpu" else {"small": (40, 5), "large": (12, 3), "huge": (8, 2)}[size_of(name)]
    )

    def fit() -> Timed:
        model = calkit.calibrator("gets", preset=preset_for(name), max_epochs=ours, patience=None, **options)
        return Timed(epoch_seconds(model, data), expected)

    settings = (data, theirs, start.lr, start.weight_decay, training.median_epoch)
    peers = {
        label: partial(training.timed_fit, models.GETS(library(data.graph), data, start.module), *settings)
        for label, library in libraries.items()
    }
    if isinstance(data.graph.features, calkit.Csr):
        sparse = models.GETS(PyG(data.graph), data, start.module, sparse=True)
        peers["PyG, sparse features"] = partial(training.timed_fit, sparse, *settings)
    return Contest(fit, with_dgl_apart(peers), _assert_mostly_close)


def cagcn_fit(name: str, epochs: int = 200) -> Contest:
    data, options = job(name), {"preset": preset_for(name), "max_epochs": epochs, "patience": None}
    start = _started("cagcn", name, data)
    expected = start.predict_proba(data.graph, data.logits)
    settings = (data, epochs, start.lr, start.weight_decay, sum)
    peers = {
        label: partial(training.timed_fit, models.CaGCN(library(data.graph), data, start.module), *settings)
        for label, library in LIBRARIES.items()
    }
    return Contest(
        lambda: data.fit(calkit.calibrator("cagcn", **options)) and expected,
        with_dgl_apart(peers),
        assert_close,
    )


def prediction(name: str) -> Contest:
    data = job(name)
    model = _started("gets", name, data)
    plain = models.GETS(DGL(data.graph), data, model.module)
    ours = partial(model.predict_proba, data.graph, data.logits)
    return Contest(ours, with_dgl_apart({"DGL": partial(training.probs, plain)}), _assert_mostly_close)


def cases() -> Iterator[Case]:
    for name in PAPER_GRAPHS:
        yield Case("GETS epoch, the paper's graphs", name, partial(gets_epoch, name), 15, size_of(name))
    others = "GETS epoch, other shapes"
    for name in ("generated-arxiv", "generated-reddit"):
        yield Case(others, name, partial(gets_epoch, name), 20, size_of(name))
    for name in ODD_SHAPES:
        yield Case(others, name, partial(gets_epoch, name), 12, "large")
    yield Case(others, "pubmed, k = 7, width 23", partial(gets_epoch, "pubmed", k=7, hidden=23), 12, "large")
    yield Case(others, "pubmed", partial(gets_epoch, "pubmed"), 12, "large", threads=1)
    for name, epochs in {
        "cora": 200,
        "pubmed": 200,
        "computers": 200,
        "mostly hubs": 100,
        "generated-arxiv": 100,
    }.items():
        yield Case(
            "CaGCN, whole fit",
            f"{name}, {epochs} epochs",
            partial(cagcn_fit, name, epochs),
            10,
            size_of(name),
        )
    for name in ("cora", "pubmed", "physics", "170 classes, 77 features", "generated-arxiv"):
        yield Case(
            "`predict_proba` of GETS", name, partial(prediction, name), 3, size_of(name), only_dgl=True
        )
