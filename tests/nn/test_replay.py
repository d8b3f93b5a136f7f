"""A replayed fit is the fit."""

import pytest
import torch

import calkit
from calkit.ops import replay

SPECS = [
    *("gets", "cagcn:margin=0.5", "gats", "ts:preset=paper/cora", "gets:preset=paper/citeseer"),
    *("gets:backbone=gat,gate=softmax", "gets:backbone=gin,gate=paper", "gets:backbone=mlp,gate=uniform"),
    "gets:layers=3,experts=[mlp]",
]


@pytest.fixture
def plays(monkeypatch):
    played, play = [], replay._Tape.play
    monkeypatch.setattr(replay._Tape, "play", lambda tape: played.append(1) or play(tape))
    return played


def fitted(spec, toy):
    model = calkit.calibrator(spec, max_epochs=12, patience=None)
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)


@pytest.mark.parametrize("spec", SPECS)
def test_replay_changes_nothing(spec, toy, plays, monkeypatch):
    replayed = fitted(spec, toy)
    assert len(plays) == 19
    monkeypatch.setattr(replay, "_MOST_BYTES", 0)
    eager = fitted(spec, toy)
    assert len(plays) == 19
    torch.testing.assert_close(replayed.history, eager.history, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(replayed.module.state_dict(), eager.module.state_dict())


class Counting(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.linear, self.calls = torch.nn.Linear(shapes.classes, 1), 0

    def forward(self, batch):
        self.calls += 1
        return self.linear(batch.logits)


class Peeking(Counting):
    replayable = True

    def forward(self, batch):
        return super().forward(batch) * self.linear.bias.item()


class Masking(Counting):
    replayable = True

    def forward(self, batch):
        out = super().forward(batch)
        return out - out[out > 0].sum()


def with_expert(factory, toy):
    class Plugin:
        @calkit.hookimpl
        def calkit_experts(self):
            return {"mine": factory}

    model = calkit.calibrator("gets", plugins=[Plugin()], experts=["mine"], max_epochs=8, patience=None)
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration)


@pytest.mark.parametrize("factory", [Counting, Masking])
def test_unmarked_modules_and_changing_shapes_run_every_pass(factory, toy, plays):
    assert with_expert(factory, toy).module.mixture.experts[1].calls == 17
    assert not plays


def test_a_wrong_mark_is_an_error(toy):
    with pytest.raises(calkit.PluginError, match="marked replayable"):
        with_expert(Peeking, toy)


class Reweighting(Counting):
    replayable = True

    def forward(self, batch):
        edges = batch.graph.adjacency
        matrix = calkit.Csr(edges.offsets, edges.indices, edges.shape[1], torch.rand(edges.nnz))
        return self.linear(matrix @ batch.context.logits)


def test_a_matrix_that_each_pass_makes_anew_is_replayed_with_its_new_entries(toy, plays, monkeypatch):
    replayed = with_expert(Reweighting, toy)
    assert plays
    monkeypatch.setattr(replay, "_MOST_BYTES", 0)
    torch.testing.assert_close(replayed.history, with_expert(Reweighting, toy).history, rtol=1e-5, atol=1e-6)
