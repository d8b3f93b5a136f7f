"""Edge weights and types in files."""

import numpy as np
import pytest
import scipy.sparse

from calkit import Graph, InputError
from calkit.io import load_inputs

LOGITS = "id,a,b\n0,0.5,1\n1,1.5,0\n2,0.5,2\n"
WEIGHTED = Graph([[0, 1], [1, 2]], weights=[2, 5], undirected=True)
PLAIN = WEIGHTED.without_weights()
TYPED = Graph.from_relations(
    {("author", "writes", "paper"): [[0, 0, 1], [0, 1, 2]], ("paper", "cites", "paper"): [[0], [2]]},
    "paper",
    undirected=True,
)
TABLE = "source,source_type,relation,target,target_type\n0,author,writes,0,paper\n0,paper,cites,2,paper\n"
TABLE += "1,author,writes,2,paper\n0,author,writes,1,paper\n"


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("source,target,weight\n0,1,2\n1,2,5\n", WEIGHTED),
        ("Edge Weight,u,v\n2,0,1\n1,1,2\n4,1,2\n", WEIGHTED),
        ("source,target,weight\n0,1,2\n1,0,2\n1,2,5\n", WEIGHTED),
        (("u,v,amount\n0,1,2\n1,2,5\n", "weight=amount"), WEIGHTED),
        (("0 1 2\n1 2 5\n", "weight=3"), WEIGHTED),
        ("0 1 {'weight': np.float64(0.4)}\n1 2 {'time': 3}\n", WEIGHTED),
        ("source,target,timestamp\n0,1,2\n1,2,5\n", PLAIN),
        ("0 1 0.2\n1 2 0.5\n", PLAIN),
        (("source,target,weight\n0,1,-2\n1,2,5\n", "weight=none"), PLAIN),
    ],
)
def test_only_what_is_called_a_weight_is_one(load, edges, expected):
    assert load(logits=LOGITS, edges=edges).graph.fingerprint == expected.fingerprint
    assert load(logits=LOGITS, edges=edges, plain_edges=True).graph.fingerprint == PLAIN.fingerprint


def test_weights_in_arrays(tmp_path):
    matrix = scipy.sparse.coo_array(([2, 5], ([0, 1], [1, 2])), (3, 3))
    scipy.sparse.save_npz(tmp_path / "sparse.npz", matrix)
    np.save(tmp_path / "dense.npy", matrix.toarray())
    np.savez(tmp_path / "list.npz", edge_index=[[0, 1], [1, 2]], edge_weight=[2, 5])
    for file in tmp_path.iterdir():
        assert load_inputs(edges=file).graph.fingerprint == WEIGHTED.fingerprint
        assert load_inputs(edges=f"{file}::weight=none").graph.fingerprint == PLAIN.fingerprint
    np.savez(tmp_path / "nodes.npz", edge_index=[[0, 1], [1, 2]], weights=[2, 5, 1])
    assert load_inputs(edges=tmp_path / "nodes.npz").graph.weights is None


@pytest.mark.parametrize("wrong", ["-1", "", "inf"])
def test_a_wrong_weight_names_its_edge(load, wrong):
    with pytest.raises(InputError, match="csv: edge 2, from 'bob' to 'cy', has the weight"):
        load(edges=f"source,target,weight\nann,bob,1\nbob,cy,{wrong}\n")


def test_a_later_file_has_its_weights_where_the_fit_had_them(load):
    text = "source,target,amount\n0,1,2\n1,2,5\n"
    layout = load(edges=(text, "weight=amount")).layout
    assert load(edges=text, fitted=layout).graph.fingerprint == WEIGHTED.fingerprint


def test_types_in_columns(load):
    data = load(logits=LOGITS, edges=TABLE, node_type="paper")
    assert data.graph.fingerprint == TYPED.fingerprint
    assert "'author writes paper'" in data.summary[-1]
    assert load(logits=LOGITS, edges=TABLE, fitted=data.layout).graph.fingerprint == TYPED.fingerprint
    assert load(labels="id,label\n0,a\n1,b\n", edges=TABLE, node_type="paper").labels.tolist() == [0, 1, -1]
    assert load(logits=LOGITS, edges=TABLE, plain_edges=True).graph.types is None


def test_a_file_for_each_relation(load, tmp_path):
    (tmp_path / "one.csv").write_text("author_id,paper_id\nann,0\nann,1\nbob,2\n")
    np.save(tmp_path / "two.npy", [[0], [2]])
    two = f"{tmp_path}/two.npy::source_type=paper,target_type=paper,relation=cites"
    data = load(logits=LOGITS, edges=[f"{tmp_path}/one.csv::relation=writes", two], node_type="paper")
    assert data.graph.fingerprint == TYPED.fingerprint
    (tmp_path / "three.csv").write_text("source,target\n0,1\n")
    graph = load(logits=LOGITS, edges=[tmp_path / "two.npy", tmp_path / "three.csv"]).graph
    assert set(graph.types.paths) == {("node", "two", "node"), ("node", "three", "node")}


def test_types_in_a_table_of_all_nodes(load):
    nodes = "id,type,a,b\n0,paper,0.5,1\n7,author,,\n1,paper,1.5,0\n2,paper,0.5,2\n8,author,,\n"
    edges = "source,target,type\n7,0,writes\n7,1,writes\n8,2,writes\n0,2,cites\n"
    data = load(logits=nodes, types=nodes, edges=edges, node_type="paper")
    assert data.graph.fingerprint == TYPED.fingerprint and data.logits.shape == (3, 2)


@pytest.mark.parametrize(
    ("edges", "node_type", "cause"),
    [
        (TABLE, None, "Say with --node-type"),
        (TABLE, "papers", "None is 'papers'"),
        (TABLE + "1,author,writes,9,paper\n", "paper", "edges.csv: the node 9 is not among"),
        (TABLE + "1,,writes,1,paper\n", "paper", "empty cell where a type"),
        (TABLE + ",author,writes,1,paper\n", "paper", "empty cell where a node's id"),
        (TABLE + "1,author,writes,1,Paper\n", "paper", "write them alike"),
        ("0,1\n1,2\n", "paper", "does not say which types"),
    ],
)
def test_refusals(load, edges, node_type, cause):
    with pytest.raises(InputError, match=cause):
        load(logits=LOGITS, edges=edges, node_type=node_type)
