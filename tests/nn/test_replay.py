"""A replayed fit is the fit."""

import itertools
import random

import numpy as np
import pytest
import torch

import calkit
from calkit.ops import replay

SPECS = [
    *("gets", "cagcn:margin=0.5", "gats", "ts:preset=paper/cora", "gets:preset=paper/citeseer"),
    *("gets:backbone=gat,gate=softmax", "gets:backbone=gin,gate=paper", "gets:backbone=mlp,gate=uniform"),
    *("gets:layers=3,experts=[mlp]", "wats", "gets:loss=brier,balance=1"),
]


@pytest.fixture
def plays(monkeypatch):
    played, play = [], replay._Tape.play
    monkeypatch.setattr(replay._Tape, "play", lambda tape: played.append(1) or play(tape))
    return played


def fitted(spec, toy):
    model = calkit.calibrator(spec, max_epochs=12, patience=None)
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)


def assert_same(first, second):
    torch.testing.assert_close(first.history, second.history, rtol=0, atol=0)
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("spec", SPECS)
def test_replay_changes_nothing(spec, toy, plays, monkeypatch):
    replayed = fitted(spec, toy)
    assert len(plays) >= 17
    plays.clear()
    monkeypatch.setattr(replay, "_MOST_BYTES", 0)
    assert_same(replayed, fitted(spec, toy))
    assert not plays


LATE = 20  # passes: well after the epochs in which the recording is made and checked
counter = {"passes": 0}


class Expert(torch.nn.Module):
    replayable = True

    def __init__(self, shapes, then):
        super().__init__()
        self.linear, self.then = torch.nn.Linear(shapes.classes, 1), then
        self.lstm, self.norm = torch.nn.LSTM(1, 1), torch.nn.BatchNorm1d(1)
        self.register_buffer("clock", torch.zeros(()))
        self.passes, self.log, self.average = 0, [], torch.zeros(())
        self.generator, self.array = torch.Generator().manual_seed(0), np.zeros(1, np.float32)

    def forward(self, batch):
        self.clock += 1
        return self.then(self, batch, self.linear(batch.logits))


def accumulates(self, batch, h):
    total = torch.tensor(0.0)
    total += h.mean()
    return h + total


def reweights(self, batch, h):
    edges = batch.graph.adjacency
    matrix = calkit.Csr(edges.offsets, edges.indices, edges.shape[1], torch.rand(edges.nnz))
    return self.linear(matrix @ batch.context.logits)


def logs(self, batch, h):
    calkit.each_pass(lambda value: self.log.append(value.item()), h.detach().mean())
    return h


def counts(self, batch, h):
    self.passes += 1
    return h * (2 if self.passes > LATE else 1)


def counts_in_each_pass(self, batch, h):
    calkit.each_pass(lambda: setattr(self, "passes", self.passes + 1))
    return h * (2 if self.passes > LATE else 1)


def counts_globally(self, batch, h):
    counter["passes"] += 1
    return h * (2 if counter["passes"] > LATE else 1)


def counts_by_iterator(self, batch, h):
    return h * (2 if next(vars(self).setdefault("ticks", itertools.count())) > LATE else 1)


def counts_in_numpy(self, batch, h):
    passes = torch.from_numpy(self.array)
    passes += 1
    return h * passes


def rebinds(self, batch, h):
    self.average = 0.9 * self.average + 0.1 * h.detach().mean()
    return h - self.average


class NumPyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(np.tanh(grad.numpy()))


REPLAYED = {
    "accumulates": accumulates,
    "reweights": reweights,
    "logs": logs,
    "rrelu": lambda self, batch, h: torch.nn.functional.rrelu(h, training=self.training),
    "indexes": lambda self, batch, h: h + h[h[:, 0].argsort()],
    "batch norm": lambda self, batch, h: self.norm(h),
    "own generator": lambda self, batch, h: h + torch.randn(h.shape, generator=self.generator),
    "reads a constant": lambda self, batch, h: h / batch.context.logits.std().item(),
}
NOT_REPLAYED = {
    **{f.__name__: f for f in (counts, counts_in_each_pass, counts_globally, counts_by_iterator)},
    **{f.__name__: f for f in (counts_in_numpy, rebinds)},
    "item": lambda self, batch, h: h * self.linear.bias.item(),
    "late branch": lambda self, batch, h: 2 * h if self.clock > 9 else h,
    "late branch by numpy": lambda self, batch, h: 2 * h if (self.clock + 1).numpy() > 9 else h,
    "late branch by tolist": lambda self, batch, h: 2 * h if self.clock.tolist() > 9 else h,
    "late value in a list": lambda self, batch, h: h * torch.tensor([self.clock // 9 + 1]),
    "rare draw": lambda self, batch, h: 2 * h if random.random() < 0.05 else h,
    "numpy in backward": lambda self, batch, h: NumPyBackward.apply(h),
    "mask": lambda self, batch, h: h - h[h > 0].sum(),
    "sparse": lambda self, batch, h: torch.sparse.mm(torch.eye(len(h)).to_sparse(), h),
}


def with_expert(factory, toy, spec="gets:preset=paper/cora"):
    class Plugin:
        @calkit.hookimpl
        def calkit_experts(self):
            return {"mine": factory}

    counter["passes"] = 0
    random.seed(0)
    options = {"inputs": [], "experts": ["mine"], "max_epochs": 16, "patience": None, "lr": 0.01}
    model = calkit.calibrator(spec, plugins=[Plugin()], **options)
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration)


@pytest.mark.parametrize(
    ("name", "spec"),
    [(name, "gets:preset=paper/cora") for name in (*REPLAYED, *NOT_REPLAYED, "lstm")]
    + [(name, "gets") for name in ("batch norm", "logs", "counts", "late branch", "lstm")],
)
@pytest.mark.slow
def test_an_expert_gives_what_it_gives_without_the_mark(name, spec, toy, plays, monkeypatch):
    then = (REPLAYED | NOT_REPLAYED).get(name, lambda self, batch, h: self.lstm(h)[0])
    marked = with_expert(lambda shapes: Expert(shapes, then), toy, spec)
    assert name == "lstm" or bool(plays) == (name in REPLAYED)
    plays.clear()
    monkeypatch.setattr(Expert, "replayable", False)
    plain = with_expert(lambda shapes: Expert(shapes, then), toy, spec)
    assert not plays
    assert_same(marked, plain)
    first, second = (model.module.mixture.experts[0] for model in (marked, plain))
    assert (first.log, first.passes, first.array) == (second.log, second.passes, second.array)


def test_a_regulariser_that_counts_is_not_replayed(toy, plays):
    class Annealed(type(calkit.calibrator("cagcn"))):
        def regulariser(self, logits, labels):
            self.metadata["passes"] = self.metadata.get("passes", 0) + 1

    model = Annealed(preset="paper/cora", max_epochs=9, patience=None)
    assert model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration).metadata["passes"] == 9


def test_cagcn_takes_an_expert_that_returns_a_tensor(toy):
    class Plugin:
        @calkit.hookimpl
        def calkit_experts(self):
            return {"gcn": lambda shapes: Expert(shapes, lambda self, batch, h: h)}

    model = calkit.calibrator("cagcn", plugins=["no:gcn", Plugin()], max_epochs=5)
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration)
    assert isinstance(model.module.network, Expert)
    assert torch.equal(model.predict_proba(toy.graph, toy.logits).argmax(1), toy.logits.argmax(1))
