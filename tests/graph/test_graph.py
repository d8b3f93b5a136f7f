import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from twins import random_csr, seeds

import calkit
from calkit.graph import edges as edge_module

pairs = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=60)


def as_edge_index(listed):
    return np.array(listed, dtype=np.int64).reshape(-1, 2).T


@given(pairs, st.booleans(), st.booleans())
def test_edges_and_weights_follow_the_definition(listed, undirected, loops):
    dense = np.eye(9) * loops
    for source, target in listed + [pair[::-1] for pair in listed] * undirected:
        dense[target, source] = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edge_module, "_CHUNK", 4)
        graph = calkit.Graph(as_edge_index(listed), 9, undirected=undirected, self_loops=loops)
        again = calkit.Graph.from_csr(graph.adjacency.offsets, graph.adjacency.indices)
    assert graph.edge_index.flip(0).T.tolist() == np.argwhere(dense).tolist()
    weights = dense / np.sqrt(np.outer(dense.sum(1), dense.sum(0)).clip(min=1))
    np.testing.assert_allclose(graph.normalized.to_dense(), weights, rtol=1e-6)
    np.testing.assert_array_equal(again.adjacency.to_dense(), np.maximum(dense, np.eye(9)))


@given(seeds)
def test_unsorted_csr_arrays_give_the_same_graph(seed):
    torch.manual_seed(seed)
    matrix = random_csr(20, 20, weighted=False)
    expected = calkit.Graph(torch.stack([matrix.indices.long(), matrix.rows_of_entries()]), 20)
    assert calkit.Graph.from_csr(matrix.offsets, matrix.indices).fingerprint == expected.fingerprint


def test_memory_mapped_arrays_are_not_copied(toy, tmp_path):
    arrays = {
        "offsets": toy.graph.adjacency.offsets,
        "indices": toy.graph.adjacency.indices,
        "features": toy.features,
    }
    for name, array in arrays.items():
        np.save(tmp_path / name, array.numpy())
    mapped = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays]
    graph = calkit.Graph.from_csr(*mapped)
    kept = (graph.normalized.offsets, graph.normalized.indices, graph.features)
    assert [tensor.data_ptr() for tensor in kept] == [array.ctypes.data for array in mapped]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("density", [0.05, 0.9])
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        scipy.sparse.coo_matrix,
        scipy.sparse.csc_array,
        lambda x: torch.tensor(x).to_sparse(),
        lambda x: torch.tensor(x).to_sparse_csr(),
    ],
)
def test_features_are_stored_by_their_density_not_their_form(form, density):
    values = scipy.sparse.random(30, 20, density, random_state=0).toarray()
    stored = calkit.Graph([[0], [1]], features=form(values)).features
    assert isinstance(stored, calkit.Csr) == (density < 0.5)
    np.testing.assert_allclose(stored.to_dense(), values, rtol=1e-6)
    values[7, 3] = np.nan
    with pytest.raises(calkit.InputError, match="row 7"):
        calkit.Graph([[0], [1]], features=form(values))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: calkit.Graph([[0], [5]], 5), "node 5, but there are 5"),
        (lambda: calkit.Graph([[-1], [2]], 5), "node -1"),
        (lambda: calkit.Graph([[0], [10**12]]), "limit"),
        (lambda: calkit.Graph([[0], [1]], 10**12), "limit"),
        (lambda: calkit.Graph([[0, 1], [1, 2], [2, 0]]), "Transpose"),
        (lambda: calkit.Graph([[0.5], [1]]), "whole numbers"),
        (lambda: calkit.Graph([[0], [1]], 2.5), "num_nodes"),
        (lambda: calkit.Graph([[0], [1]], torch.tensor(2.5)), "num_nodes"),
        (lambda: calkit.Graph([[0], [1]], torch.ones(2, 4)), "as features="),
        (lambda: calkit.Graph([[0], [1]], features=np.ma.masked_equal(np.eye(2), 1)), "masked entries"),
        (lambda: calkit.Graph([]), "needs num_nodes"),
        (lambda: calkit.Graph([[0], [1]], 3, np.ones((2, 4))), "2 rows, but the graph has 3"),
        (lambda: calkit.Graph.from_csr([0, 2, 1], [0]), "offsets must rise"),
        (lambda: calkit.Graph.from_csr([0, 1, 2], [0, 2**32]), "4294967296"),
    ],
)
def test_bad_graphs_are_refused(make, message):
    with pytest.raises(calkit.InputError, match=message):
        make()


@given(seeds)
def test_submatrices_and_transposes(seed):
    torch.manual_seed(seed)
    matrix, rows, columns = random_csr(15, 12), torch.randperm(15)[:9], torch.randperm(12)[:7]
    dense = torch.from_numpy(matrix.to_scipy().toarray())
    torch.testing.assert_close(matrix.select(rows, columns).T.to_dense(), dense[rows][:, columns].T)
    torch.testing.assert_close(matrix.T.T.scaled(torch.full((15,), 2.0)).T.to_dense(), 2 * dense.T)


@pytest.mark.parametrize("nodes", [2**16 - 1, 2**16, 2**16 + 1])
def test_the_highest_node_numbers_survive_the_sort(nodes):
    last = nodes - 1
    graph = calkit.Graph([[last, 0, last, last], [0, last, last, 0]], nodes, self_loops=False)
    assert graph.edge_index.tolist() == [[last, 0, last], [0, last, last]]
