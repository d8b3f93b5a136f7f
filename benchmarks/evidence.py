"""The whole fit of `evidence`, beside that of GETS with the paper's preset on plain PyG."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import calkit
from benchmarks.harness import Case, Contest
from benchmarks.inputs import PAPER_GRAPHS, preset_for, size_of, with_gcn_logits
from benchmarks.plain import models, training
from benchmarks.plain.libraries import PyG

TIMED_EPOCHS = 3


def whole_fit(name: str) -> Contest:
    """The peer's time is that of its median epoch, times the number of epochs after which GETS stops.

    That depends on the logits, so they are a real classifier's.
    """
    data = with_gcn_logits(name)
    gets = data.fit(calkit.calibrator("gets", preset=preset_for(name)))
    plain = models.GETS(PyG(data.graph), data, gets.module, isinstance(data.graph.features, calkit.Csr))
    all_epochs = partial(training.median_epoch, times=gets.epochs)
    fit_plain = partial(
        training.timed_fit, plain, data, 1 + TIMED_EPOCHS, gets.lr, gets.weight_decay, all_epochs
    )

    def nll(probs: Tensor) -> float:
        return calkit.evaluate(data.labels, probs=probs, nodes=data.split.test, metrics="nll")["nll"]

    def no_worse(ours: calkit.Calibrator, theirs: Tensor) -> None:
        assert nll(ours.predict_proba(data.graph, data.logits)) <= nll(theirs), (
            "evidence has the higher test NLL"
        )

    peers = {"GETS on PyG": fit_plain}
    return Contest(lambda: data.fit(calkit.calibrator("evidence")), peers, no_worse)


def cases() -> Iterator[Case]:
    for name in PAPER_GRAPHS:
        yield Case("`evidence`, whole fit", name, partial(whole_fit, name), 50, size_of(name))
