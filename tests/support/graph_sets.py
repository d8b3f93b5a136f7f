from types import SimpleNamespace

import pytest
import torch

from calkit.collections import GraphSet


@pytest.fixture(scope="session")
def small_graphs():
    """120 directed graphs of 1 to 15 nodes, whose features give their class away."""
    generator = torch.Generator().manual_seed(0)
    graphs = []
    for number in range(120):
        nodes, label = 1 + number * 7 % 15, number % 4 % 3
        edges = (torch.rand(nodes, nodes, generator=generator) < 0.25).fill_diagonal_(False).nonzero().T
        x = torch.randn(nodes, 3, generator=generator) + 2 * torch.eye(3)[label]
        graphs.append(SimpleNamespace(x=x, edge_index=edges, y=torch.tensor([label])))
    return graphs


@pytest.fixture(scope="session")
def pyg_graphs(small_graphs):
    from torch_geometric.data import Data

    return [Data(**vars(graph)) for graph in small_graphs]


@pytest.fixture(scope="session")
def graphs(small_graphs):
    return GraphSet.from_pyg(small_graphs)


@pytest.fixture(scope="session")
def edge_set():
    """The edges of a Graph or a PyG object, without self loops."""
    return lambda graph: {(a, b) for a, b in graph.edge_index.T.tolist() if a != b}


@pytest.fixture
def tu_folder(tmp_path):
    """A triangle, a pair listed one way, and a lone node."""
    folder = tmp_path / "TINY"
    folder.mkdir()
    parts = {
        "A": "1, 2\n2, 1\n2, 3\n3, 2\n1, 3\n3, 1\n4, 5\n",
        "graph_indicator": "1\n1\n1\n2\n2\n3\n",
        "graph_labels": "1\n-1\n1\n",
        "node_labels": "3\n5\n3\n3\n5\n5\n",
        "node_attributes": "0.5\n1.5\n2.5\n3.5\n4.5\n5.5\n",
    }
    for part, text in parts.items():
        (folder / f"TINY_{part}.txt").write_text(text)
    return folder
