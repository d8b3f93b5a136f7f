"""Edge weights: in every constructor, and what is derived from them."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from calkit import Graph, InputError

EDGES = torch.tensor([[2, 0, 0, 3], [1, 1, 3, 2]])
WEIGHTS = torch.tensor([2.0, 0.5, 8.0, 2.0])
EXAMPLE = Graph(EDGES, 5, weights=WEIGHTS)


def random_edges(seed, nodes=12, count=40):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(nodes, (2, count), generator=generator), torch.rand(count, generator=generator) + 0.1


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_matrices_and_degrees_follow_the_dense_definition(seed, undirected, self_loops):
    edges, weights = random_edges(seed)
    graph = Graph(edges, 12, weights=weights, undirected=undirected, self_loops=self_loops)
    dense = torch.zeros(12, 12).index_put_((edges[1], edges[0]), weights, accumulate=True)
    dense = (dense.maximum(dense.T) if undirected else dense) / graph.usual_weight
    dense += torch.diag(dense.diag() == 0) * self_loops
    into, out = dense.sum(1, keepdim=True), dense.sum(0)
    torch.testing.assert_close(graph.adjacency.to_dense(), dense)
    torch.testing.assert_close(graph.degree, into[:, 0] + out)
    torch.testing.assert_close(graph.averaging.to_dense(), (dense / into).nan_to_num())
    torch.testing.assert_close(graph.normalized.to_dense(), (dense / (into * out).sqrt()).nan_to_num())


@given(st.integers(0, 10**6), st.floats(1e-300, 1e300), st.booleans(), st.booleans())
def test_equal_weights_are_no_weights(seed, value, undirected, self_loops):
    edges, options = random_edges(seed)[0].unique(dim=1), {"undirected": undirected, "self_loops": self_loops}
    graph = Graph(edges, 12, weights=np.full(edges.shape[1], value), **options)
    assert graph.weights is None
    assert graph.fingerprint == Graph(edges, 12, **options).fingerprint


def test_the_fingerprint_knows_the_weights_but_not_their_unit():
    assert Graph(EDGES, 5, weights=1000 * WEIGHTS).fingerprint == EXAMPLE.fingerprint
    assert Graph(EDGES, 5, weights=WEIGHTS.flip(0)).fingerprint != EXAMPLE.fingerprint
    assert Graph(EDGES.repeat(1, 2), 5, weights=WEIGHTS.repeat(2)).fingerprint == EXAMPLE.fingerprint
    assert EXAMPLE.with_features(torch.ones(5, 2)).fingerprint == EXAMPLE.fingerprint


def test_an_edge_of_weight_zero_is_none_until_weights_are_ignored():
    graph = Graph(EDGES, 5, weights=[1, 0, 1, 1])
    assert graph.fingerprint == Graph(EDGES[:, [0, 2, 3]], 5).fingerprint
    assert graph.with_features(None).without_weights().fingerprint == Graph(EDGES, 5).fingerprint
    assert Graph(EDGES, 5, weights=[0] * 4).num_edges == Graph([], 5, weights=[]).num_edges == 5


@pytest.mark.parametrize("wrong", [-1, np.nan, np.inf])
def test_a_wrong_weight_names_its_edge(wrong):
    with pytest.raises(InputError, match=f"Edge 2, from 0 to 3, has the weight {wrong}"):
        Graph(EDGES, weights=[1, 1, wrong, 1])
    with pytest.raises(InputError, match="from 'a' to 'b'"):
        Graph.from_networkx(nx.Graph([("a", "b", {"weight": wrong})]))


def test_a_weight_for_each_edge_is_needed():
    with pytest.raises(InputError, match="there are 4 edges"):
        Graph(EDGES, weights=[1, 2])


def test_scipy_networkx_and_csr():
    matrix = scipy.sparse.coo_array((WEIGHTS.numpy(), tuple(EDGES.numpy())), shape=(5, 5))
    network, rows = nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph), matrix.T.tocsr()
    for graph in (
        Graph.from_scipy(matrix),
        Graph.from_networkx(network),
        Graph.from_csr(rows.indptr, rows.indices, weights=rows.data),
    ):
        assert graph.fingerprint == EXAMPLE.fingerprint
    assert Graph.from_networkx(network, weights=False).weights is None
    assert Graph.from_networkx(nx.Graph([(0, 1, {"time": 5}), (1, 2, {"time": 9})])).weights is None


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.pyg(layers=False)
def test_pyg_reads_only_what_is_called_a_weight():
    from torch_geometric.data import Data
    from torch_geometric.transforms import ToSparseTensor

    data = Data(edge_index=EDGES, edge_weight=WEIGHTS, num_nodes=5)
    other = Data(edge_index=EDGES, edge_attr=WEIGHTS, time=WEIGHTS, weight=torch.rand(5), num_nodes=5)
    for graph in (
        Graph.from_pyg(data),
        Graph.from_pyg(ToSparseTensor(layout=torch.sparse_csr)(data)),
        Graph.from_pyg(other, weights="edge_attr"),
    ):
        assert graph.fingerprint == EXAMPLE.fingerprint
    assert Graph.from_pyg(other).weights is Graph.from_pyg(data, weights=False).weights is None
    with pytest.raises(InputError, match="no attribute 'amount'"):
        Graph.from_pyg(data, weights="amount")


def test_dgl():
    dgl = pytest.importorskip("dgl")
    graph = dgl.graph(tuple(EDGES), num_nodes=5)
    graph.edata["w"] = WEIGHTS[:, None]
    assert Graph.from_dgl(graph).weights is None
    assert Graph.from_dgl(graph, weights="w").fingerprint == EXAMPLE.fingerprint
    graph.edata["weight"] = WEIGHTS
    assert Graph.from_dgl(graph).fingerprint == EXAMPLE.fingerprint
