"""The attention of GAT (Velickovic et al. 2018), on the fused edge softmax."""

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from calkit.graph import Graph
from calkit.nn.stacked import glorot
from calkit.ops import activate, edge_softmax, linear
from calkit.ops.csr import Csr

_FAINT = 0.01  # of the usual weight


def looped_adjacency(graph: Graph) -> Csr:
    """The edges with self loops, for attention, which makes its own weights. Faint edges are left out."""
    return graph.cached(_looped)


def _looped(graph: Graph) -> Csr:
    if graph.weights is not None:
        return Graph(graph.edge_index[:, graph.weights >= _FAINT], graph.num_nodes).adjacency
    matrix = Graph.from_csr(graph.adjacency.offsets, graph.adjacency.indices).adjacency
    return graph.adjacency if matrix.nnz == graph.num_edges else matrix


class GraphAttention(Module):
    """Each head averages its own `width` columns of the neighbours' states h, and adds a bias.

    The weights are softmax_j leaky_relu(<a, h_i> + <b, h_j>), and `dropout` acts on them. The caller projects
    the states, so that one product can serve several layers, stacked as more heads.
    """

    def __init__(self, heads: int, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.scorer = glorot(heads, width, 2, fan_in=width, fan_out=1)  # a and b
        self.bias = Parameter(torch.zeros(heads * width))
        self.dropout = dropout

    def forward(self, matrix: Csr, states: Tensor, rows: Tensor | None = None) -> Tensor:
        """`states` is [nodes, heads * width]; `matrix` is the adjacency, or its `rows` if they are given."""
        heads = len(self.scorer)
        own_head = torch.eye(heads, dtype=states.dtype, device=states.device)[:, None, None]
        scorer = (self.scorer[..., None] * own_head).view(-1, 2 * heads)
        query, key = linear(states, scorer).split(heads, dim=1)
        query = query if rows is None else query.index_select(0, rows)
        out = edge_softmax(matrix, query, key, states, dropout=self.dropout * self.training)
        return activate(out, self.bias, relu=False)
