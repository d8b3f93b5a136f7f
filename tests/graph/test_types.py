"""Graphs with several types of nodes and edges."""

import pytest
import torch

from calkit import Graph, InputError

WRITES, CITES, REVERSE = (
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "rev_writes", "author"),
)
EDGES = {WRITES: torch.tensor([[0, 0, 1], [0, 1, 2]]), CITES: torch.tensor([[0], [2]])}
X = torch.tensor([[1.0, 2], [3, 4], [5, 6]])
EXAMPLE = Graph.from_relations(EDGES, "paper", features={"paper": X, "author": torch.ones(2, 7)})


def test_the_graph_has_the_scored_nodes_and_the_merged_one_has_all():
    assert EXAMPLE.adjacency.to_dense().tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 1]]
    merged = EXAMPLE.merged()
    assert merged.fingerprint != EXAMPLE.fingerprint and merged.merged() is merged
    by_hand = Graph([[0, 3, 3, 4, 0, 1, 2], [2, 0, 1, 2, 3, 3, 4]])
    assert merged.edge_index.equal(by_hand.edge_index)
    assert merged.features.tolist() == [*X.tolist(), [2, 3], [5, 6]]
    assert EXAMPLE.types.features("author").shape == (2, 7)
    assert EXAMPLE.types.nodes("author") == slice(3, 5)
    assert EXAMPLE.connections.tolist() == [2, 2, 3]


def test_a_reversed_relation_adds_nothing():
    weights = torch.tensor([1.0, 2, 4])
    one = Graph.from_relations(EDGES, "paper", weights={WRITES: weights})
    edges = EDGES | {REVERSE: EDGES[WRITES].flip(0)}
    both = Graph.from_relations(edges, "paper", weights={WRITES: weights, REVERSE: weights})
    assert both.types.paths == one.types.paths == (WRITES, CITES)
    assert both.merged().adjacency.to_dense().equal(one.merged().adjacency.to_dense())
    assert one.fingerprint != one.without_weights().fingerprint == EXAMPLE.fingerprint


@pytest.mark.pyg(layers=False)
def test_hetero_data():
    from torch_geometric.data import HeteroData

    data = HeteroData(paper={"x": X})
    for relation, edges in EDGES.items():
        data[relation].edge_index = edges
    assert Graph.from_pyg(data, node_type="paper").fingerprint == EXAMPLE.fingerprint
    data[WRITES].amount = torch.tensor([1.0, 2, 4])
    assert Graph.from_pyg(data, node_type="paper").merged().weights is None
    assert Graph.from_pyg(data, node_type="paper", weights="amount").merged().weights is not None
    with pytest.raises(InputError, match="node_type= one of"):
        Graph.from_pyg(data)


def test_heterograph():
    dgl = pytest.importorskip("dgl")
    graph = dgl.heterograph({relation: tuple(edges) for relation, edges in EDGES.items()})
    graph.nodes["paper"].data["feat"] = X
    converted = Graph.from_dgl(graph, node_type="paper")
    assert converted.fingerprint == EXAMPLE.fingerprint and converted.features.equal(X)
    graph.edges[WRITES].data["weight"] = torch.tensor([1.0, 2, 4])
    assert Graph.from_dgl(graph, node_type="paper").types.relations[WRITES].values is not None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"node_type": "papr"}, "Did you mean"),
        ({"num_nodes": {"author": 1}}, "has the author 1, but there are 1"),
        ({"features": {"paper": X}, "num_nodes": {"paper": 4}}, "3 rows, for 4 nodes"),
        ({"weights": {WRITES: [1, -2, 1]}}, r"Edge 1 of \('author', 'writes', 'paper'\), from 0 to 1"),
        ({"weights": {REVERSE: [1]}}, "no such relation"),
        ({"edges": {"writes": EDGES[WRITES]}}, "A relation is"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Graph.from_relations(**{"edges": EDGES, "node_type": "paper"} | arguments)
