import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit.data import generate_dataset, load_dataset, paper_split, random_split

PATH = {
    "adj_data": [1.0, 2.0, 0.0],
    "adj_indices": [1, 2, 0],
    "adj_indptr": [0, 1, 2, 3],
    "adj_shape": [3, 3],
}


@pytest.fixture
def npz(tmp_path):
    def write(**changes):
        arrays = PATH | {"labels": [0, -1, 2]} | changes
        np.savez(tmp_path / "mine.npz", **{key: value for key, value in arrays.items() if value is not None})
        return tmp_path / "mine.npz"

    return write


def edges(dataset):
    return sorted(
        (source, target) for source, target in dataset.graph.edge_index.T.tolist() if source != target
    )


def test_a_file_is_symmetrised_unless_directed(npz):
    dataset = load_dataset(npz())
    assert (dataset.name, dataset.classes, dataset.generated, dataset.graph.features) == (
        "mine",
        3,
        False,
        None,
    )
    assert edges(dataset) == [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert edges(load_dataset(npz(), directed=True)) == [(0, 1), (1, 2)]


def test_a_name_is_looked_up_in_calkit_data(npz, monkeypatch):
    monkeypatch.setenv("CALKIT_DATA", str(npz().parent))
    assert load_dataset("mine").labels.tolist() == [0, -1, 2]
    with pytest.raises(calkit.InputError, match="Did you mean 'mine'"):
        load_dataset("mien")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "no array 'labels'"),
        ({"labels": [0, 1]}, "3 nodes"),
        ({"labels": [0, 0.5, 1]}, "whole numbers"),
        ({"labels": [0, 1, 10**12]}, "Node 2"),
        ({"labels": np.array([{}, {}, {}])}, "allow_pickle"),
        ({"adj_indices": [1, 2, 3]}, "indices"),
        ({"adj_indices": [1, -2, 0]}, "indices"),
        ({"adj_indptr": [0, 9, 2, 3]}, "decreas"),
        ({"adj_shape": [10**12, 10**12]}, "limit"),
        ({"adj_shape": [3, 4]}, "square"),
        ({"attr_matrix": np.ones((2, 5))}, "3 nodes"),
        ({"attr_matrix": [[0], [np.nan], [0]]}, "row 1"),
        ({"attr_data": [1.0]}, "attr_indices"),
        ({"train_masks": [True]}, "3 nodes"),
    ],
)
def test_a_faulty_file_names_the_cause(npz, changes, message):
    with pytest.raises(calkit.InputError, match=message):
        load_dataset(npz(**changes))


def test_a_truncated_or_missing_file(npz):
    path = npz()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(calkit.InputError, match="Cannot read"):
        load_dataset(path)
    with pytest.raises(calkit.InputError, match="does not exist"):
        load_dataset(path.with_name("absent.npz"))


@pytest.mark.parametrize(
    ("name", "protocol", "nodes", "edge_count"),
    [
        ("cora", "paper", 2708, 13264),
        ("citeseer", "paper", 3327, 12431),
        ("pubmed", "paper", 19717, 108365),
        ("photo", "paper", 7487, 238087),
        ("computers", "paper", 13381, 491556),
        ("cs", "paper", 18333, 163788),
        ("physics", "paper", 34493, 495924),
        ("photo", "standard", 7650, 238162 + 7650),
    ],
)
def test_sizes_are_those_of_the_released_code(data_dir, name, protocol, nodes, edge_count):
    graph = load_dataset(data_dir / f"{name}.npz", protocol).graph
    assert (graph.num_nodes, graph.num_edges) == (nodes, edge_count)


@given(st.lists(st.integers(-1, 3), min_size=10, max_size=200), st.integers(0, 1000))
def test_random_split_follows_its_definition(values, seed):
    labels = np.array(values + [0] * 10)
    labelled = np.flatnonzero(labels >= 0)
    n = len(labelled)
    expected = np.split(labelled[np.random.default_rng(seed).permutation(n)], [int(0.2 * n), int(0.3 * n)])
    assert [part.tolist() for part in random_split(labels, seed)] == [sorted(part) for part in expected]


def test_paper_split_is_numpys_legacy_shuffle():
    order = np.arange(100)
    np.random.RandomState(3407).shuffle(order)
    assert paper_split(torch.zeros(100)).calibration.tolist() == sorted(order[20:30])


def test_too_few_labels():
    with pytest.raises(calkit.InputError, match="too few"):
        random_split(torch.tensor([0, 1, -1, 0]), 0)


@given(st.integers(4, 60), st.floats(0, 1), st.integers(0, 3), st.integers(0, 99))
def test_a_generated_graph_has_the_sizes_asked_for(nodes, density, features, seed):
    count = int(density * (nodes * (nodes - 1) // 2))
    graph = generate_dataset(nodes, count, features, 3, seed=seed).graph
    matrix = scipy.sparse.csr_array(graph.adjacency.to_scipy())
    assert (graph.num_nodes, graph.num_features, matrix.nnz) == (nodes, features, count // 2 * 2 + nodes)
    assert (matrix != matrix.T).nnz == 0 and matrix.diagonal().all()


def test_the_generated_graph_has_hubs_and_shuffled_communities():
    dataset = load_dataset("generated")
    labels, degree = dataset.labels, dataset.graph.in_degree.float()
    source, target = torch.tensor(edges(dataset)).T
    assert dataset.generated and degree.max() > 10 * degree.median()
    assert 0.55 < (labels[source] == labels[target]).float().mean() < 0.85
    assert (labels[1:] == labels[:-1]).float().mean() < 0.3


def test_the_cache_is_mapped_and_equals_a_fresh_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("CALKIT_CACHE", str(tmp_path))
    fresh = generate_dataset(500, 4000, 8, 4)
    generate_dataset(500, 4000, 8, 4, cache=True)
    monkeypatch.setattr("calkit.data.generate._generate", None)
    cached = generate_dataset(500, 4000, 8, 4, cache=True)
    assert torch.equal(cached.graph.edge_index, fresh.graph.edge_index)
    assert torch.equal(cached.graph.features, fresh.graph.features) and torch.equal(
        cached.labels, fresh.labels
    )
