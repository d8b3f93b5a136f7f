"""Edges held out of a graph, and their negatives."""

import pytest
import torch
from links import ring

import calkit
from calkit.data import split_edges


def unordered(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist() if pair[0] != pair[1]}


@pytest.mark.parametrize("negatives", ["random", "hard"])
def test_the_parts_are_disjoint_and_negatives_are_no_edges(negatives):
    data = ring(0, negatives)
    whole, kept = unordered(data.whole.edge_index), unordered(data.graph.edge_index)
    held, sampled = (unordered(data.pairs[:, data.labels == label]) for label in (1, 0))
    assert kept | held == whole and not kept & held and not sampled & whole
    assert len(held) == len(sampled) == len(data.labels) / 2
    for rows, share in (data.calibration, 0.05), (data.test, 0.1):
        assert data.labels[rows].sum() == len(rows) / 2 == int(share * len(whole))


def test_hard_negatives_share_an_end_and_lie_close():
    def distances(data):
        gap = data.pairs[:, data.labels == 0].diff(dim=0).abs()
        return gap.minimum(1500 - gap)

    hard = ring(0, "hard")
    assert torch.equal(hard.pairs[0, ::2], hard.pairs[0, 1::2])
    assert distances(hard).float().quantile(0.98) < 45 < 300 < distances(ring()).median()


def test_seeds():
    graph = ring().whole
    first, again, other = (split_edges(graph, seed=seed).pairs for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_graphs_that_cannot_be_split():
    with pytest.raises(calkit.InputError, match="too few to hold"):
        split_edges(calkit.Graph([[0, 1], [1, 2]]))
    with pytest.raises(calkit.InputError, match="too few negatives"):
        split_edges(calkit.Graph(torch.ones(12, 12).nonzero().T), "hard")
    with pytest.raises(calkit.InputError, match="'random' or 'hard'"):
        split_edges(ring().whole, "easy")
