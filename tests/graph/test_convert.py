import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch

from calkit import Graph, InputError

EDGES = torch.tensor([[2, 0, 0], [1, 1, 3]])
X = torch.arange(1.0, 11).reshape(5, 2)


def assert_is_the_example(graph, undirected=False):
    expected = torch.eye(5)
    expected[EDGES[1], EDGES[0]] = 1
    assert torch.equal(graph.adjacency.to_dense(), expected.maximum(expected.T) if undirected else expected)
    assert torch.equal(graph.features, X)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.pyg(layers=False)
def test_pyg():
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.transforms import ToSparseTensor

    assert_is_the_example(Graph.from_pyg(Data(X, EDGES)))
    assert_is_the_example(Graph.from_pyg(Data(X, EdgeIndex(EDGES))))
    assert_is_the_example(Graph.from_pyg(ToSparseTensor(layout=torch.sparse_csr)(Data(X, EDGES))))
    assert_is_the_example(Graph.from_pyg(Data(X, EDGES), undirected=True), undirected=True)
    assert Graph.from_pyg(Data(num_nodes=3)).num_edges == 3
    with pytest.raises(InputError, match="needs a dict"):
        Graph.from_pyg(HeteroData())


def test_dgl():
    dgl = pytest.importorskip("dgl")
    graph = dgl.graph(tuple(EDGES), num_nodes=5)
    assert_is_the_example(Graph.from_dgl(graph, X))
    graph.ndata["feat"] = X
    assert_is_the_example(Graph.from_dgl(graph))
    with pytest.raises(InputError, match="no 'x', only"):
        Graph.from_dgl(graph, "x")


@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_scipy_skips_stored_zeros(kind):
    assert_is_the_example(
        Graph.from_scipy(kind(([3, 1, -1, 0], ([2, 0, 0, 4], [1, 1, 3, 0])), shape=(5, 5)), X, weights=False)
    )


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
def test_networkx_nodes_that_are_row_numbers_keep_them(kind):
    graph = kind(EDGES.T.tolist())
    graph.add_node(4)
    nx.set_node_attributes(graph, dict(enumerate(X.numpy())), "x")
    assert_is_the_example(Graph.from_networkx(graph, "x"), undirected=kind is nx.Graph)


def test_networkx_with_names():
    graph = nx.empty_graph("edcba", nx.DiGraph)
    graph.add_edges_from(["cd", "ed", "eb"])
    assert_is_the_example(Graph.from_networkx(graph, X))
    assert Graph.from_networkx(graph, nodelist="abcde").in_degree.tolist() == [1, 2, 1, 3, 1]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda: Graph.from_dgl(object()), "DGLGraph"),
        (lambda: Graph.from_scipy(np.eye(2)), "SciPy sparse"),
        (lambda: Graph.from_scipy(scipy.sparse.eye(2, 3)), "square"),
        (lambda: Graph.from_networkx(nx.path_graph(3), "x"), "no attribute 'x'"),
        (lambda: Graph.from_networkx(nx.path_graph(3), nodelist=[0, 1, 1]), "once"),
    ],
)
def test_refusals(convert, cause):
    with pytest.raises(InputError, match=cause):
        convert()
