"""TorchCP and MAPIE choose the same, where they are installed."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.pyg(layers=False)]


@pytest.fixture
def bench(monkeypatch):
    pytest.importorskip("threadpoolctl")
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from benchmarks import rules

    return rules


def agree(contest):
    ours = contest.ours()
    assert ours.any() and not ours.all()
    for peer in contest.peers.values():
        contest.agree(ours, peer())


@pytest.mark.parametrize(
    ("peer", "score"),
    [("mapie", "lac"), *(("torchcp", score) for score in ("lac", "aps", "raps", "daps", "snaps"))],
)
def test_sets(bench, peer, score):
    pytest.importorskip(peer)
    agree(bench.sets(score, bench.job("generated"), (peer,)))


def test_a_recall_takes_no_more_flags_than_mapie(bench):
    pytest.importorskip("mapie")
    agree(bench.flags(bench.job("generated")))
