"""The whole fit of `evidence`, beside that of GETS with the paper's preset on plain DGL."""

import dataclasses
import statistics
from collections.abc import Iterator
from functools import partial

import calkit
from benchmarks.harness import Case, Contest, Timed
from benchmarks.inputs import PAPER_GRAPHS, Job, job, preset_for, size_of
from benchmarks.plain import models, training
from benchmarks.plain.libraries import DGL
from calkit.classifiers import train_classifier

TIMED_EPOCHS = 3


def _with_gcn_logits(name: str) -> Job:
    """How long GETS trains depends on the logits, so they are a real classifier's."""
    data = job(name)
    sets = {"train": data.split.train, "validation": data.split.calibration}
    logits = train_classifier("gcn", data.graph, data.labels, data.logits.shape[1], **sets, dataset=name)
    return dataclasses.replace(data, logits=logits)


def whole_fit(name: str) -> Contest:
    """The peer's time is that of its median epoch, times the number of epochs after which GETS stops."""
    data = _with_gcn_logits(name)
    gets = data.fit(calkit.calibrator("gets", preset=preset_for(name)))

    def fit_plain() -> Timed:
        model = models.GETS(DGL(data.graph), data, gets.module)
        seconds = training.fit(model, data, 1 + TIMED_EPOCHS, gets.lr, gets.weight_decay)[1:]
        return Timed(statistics.median(seconds) * gets.epochs, gets)

    def nll(model: calkit.Calibrator) -> float:
        probs = model.predict_proba(data.graph, data.logits)
        return calkit.evaluate(data.labels, probs=probs, nodes=data.split.test, metrics="nll")["nll"]

    def no_worse(ours: calkit.Calibrator, theirs: calkit.Calibrator) -> None:
        assert nll(ours) <= nll(theirs), "evidence has the higher test NLL"

    return Contest(lambda: data.fit(calkit.calibrator("evidence")), {"GETS on DGL": fit_plain}, no_worse)


def cases() -> Iterator[Case]:
    for name in PAPER_GRAPHS:
        yield Case("`evidence`, whole fit", name, partial(whole_fit, name), 50, size_of(name))
