from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit.collections import node_features
from calkit.data import Dataset, load_dataset, random_split
from calkit.shifts.trials import domain_split, make_trial, parse_shift


@pytest.fixture
def nodes(toy):
    return Dataset("toy", toy.graph, toy.labels, 4)


def test_goods_proportions():
    split, held_out = domain_split(torch.arange(100), torch.zeros(100), seed=0)
    assert list(map(len, split)) == [40, 10, 10] and held_out.tolist() == list(range(20))
    assert sorted(torch.cat(split).tolist()) == list(range(40, 100))


@given(st.integers(0, 10**6), st.integers(3, 30), st.integers(60, 300))
def test_a_domain_split_keeps_ties_together_and_skips_unlabelled_items(seed, distinct, count):
    values = torch.randint(distinct, (count,), generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 9 - 1
    split, held_out = domain_split(values, labels, seed)
    used = torch.cat([*split, held_out])
    assert len(used.unique()) == len(used) and (labels[used] >= 0).all() and all(map(len, split))
    assert values[held_out].max() < values[torch.cat(split)].min()
    assert len(held_out) == ((values <= values[held_out].max()) & (labels >= 0)).sum()


def test_coras_shifted_nodes_are_its_leaves(data_dir):
    cora = load_dataset(data_dir / "cora.npz")
    trial = make_trial(cora, ["degree"], seed=0)
    assert list(map(len, trial.split)) == [1100, 270, 270]
    assert torch.equal(trial.shifted["degree"][1], (cora.graph.in_degree == 2).nonzero()[:, 0])


@pytest.mark.parametrize(("spec", "sizes"), [("size", {1, 2, 3}), ("size:test=high", {13, 14, 15})])
def test_the_size_shift(graphs, spec, sizes):
    data, items = make_trial(graphs, [spec], seed=0).shifted["size"]
    assert data is graphs and set(graphs.sizes[items].tolist()) == sizes


def test_the_degree_of_a_graph_is_its_mean(graphs, small_graphs):
    degrees = torch.tensor([graph.edge_index.shape[1] / len(graph.x) for graph in small_graphs])
    trial = make_trial(graphs, ["degree"], seed=0)
    assert degrees[trial.shifted["degree"][1]].max() < degrees[trial.split.train].min()


def test_edges_go_in_pairs_and_stronger_removals_include_weaker_ones(nodes, edge_set):
    trial = make_trial(nodes, ["edges:strength=[0,0.2,0.6,1]"], seed=0)
    assert list(trial.shifted) == ["edges 0", "edges 0.2", "edges 0.6", "edges 1"]
    whole, most, few, none = (edge_set(data.graph) for data, _ in trial.shifted.values())
    assert edge_set(nodes.graph) == whole > most > few > none == set()
    assert few == {(b, a) for a, b in few}
    assert [len(most) / len(whole), len(few) / len(whole)] == pytest.approx([0.8, 0.4], abs=0.05)
    assert trial.shifted["edges 1"][0].graph.num_edges == 300


@pytest.mark.parametrize("sparse", [False, True])
def test_noise_changes_its_share_of_the_features(nodes, sparse):
    features = torch.rand(300, 200, generator=torch.Generator().manual_seed(0)) + 1
    features = features.where(features > 1.98, 0) if sparse else features
    data = replace(nodes, graph=nodes.graph.with_features(features.clone()))
    noisy = make_trial(data, ["noise:strength=0.3"], seed=0).shifted["noise 0.3"][0].graph
    assert isinstance(noisy.features, calkit.Csr) == sparse and noisy.fingerprint == data.graph.fingerprint
    changed = node_features(noisy) != features
    assert changed[features != 0].float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert node_features(noisy).sum().item() == pytest.approx(features.sum().item(), rel=0.06)
    assert torch.equal(node_features(data.graph), features)


def test_damage_leaves_the_split_alone(nodes, graphs):
    trial = make_trial(nodes, ["edges", "noise"], seed=3)
    assert len(trial.shifted) == 6 and all(map(torch.equal, trial.split, random_split(nodes.labels, 3)))
    assert all(items is trial.split.test for _, items in trial.shifted.values())
    trial = make_trial(graphs, ["size", "edges", "noise"], seed=3)
    data, items = trial.shifted["noise 0.5"]
    assert torch.equal(data.labels[items], graphs.labels[trial.split.test])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("degre", "Did you mean 'degree'"),
        ("edges:strength=2", "strength"),
        ("edges:strength=[]", "strength"),
        ("size:strength=0.5", "options are: test"),
        ("size:test=big", "big"),
    ],
)
def test_a_bad_spec(spec, message):
    with pytest.raises(calkit.InputError, match=message):
        parse_shift(spec)


def test_a_shift_that_does_not_suit_the_data(nodes, graphs):
    bare = replace(nodes, graph=calkit.Graph(torch.zeros(2, 0), num_nodes=300))
    cases = [
        (nodes, ["size"], None, "set of graphs"),
        (graphs, ["resolution"], None, "two resolutions"),
        (graphs, ["size", "degree"], None, "only one"),
        (nodes, ["degree"], random_split(nodes.labels, 0), "its own split"),
        (bare, ["degree"], None, "too few"),
        (bare, ["noise"], None, "needs features"),
    ]
    for data, shifts, split, message in cases:
        with pytest.raises(calkit.InputError, match=message):
            make_trial(data, shifts, 0, split)
