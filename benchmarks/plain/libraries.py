"""A graph and a graph convolution in each peer library, with sparse formats and normalisation built ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

if TYPE_CHECKING:
    import calkit


class Deferred(Module):
    """Stands for `make(*arguments)`, which it becomes when it is unpickled in DGL's process."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self.recipe = make, arguments

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recipe


def _dgl_graph(offsets: Tensor, indices: Tensor) -> Any:
    import dgl

    no_ids = torch.empty(0, dtype=torch.int32)
    made = dgl.graph(("csc", (offsets, indices, no_ids)), num_nodes=len(offsets) - 1)
    made.create_formats_()
    return made


def _graph_conv(weight: Tensor, bias: Tensor) -> Module:
    from dgl.nn import GraphConv

    layer = GraphConv(*weight.shape, allow_zero_in_degree=True)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def torch_csr(matrix: calkit.Csr) -> Tensor:
    return torch.sparse_csr_tensor(matrix.offsets.int(), matrix.indices, matrix.entry_values(), matrix.shape)


class DGL:
    def __init__(self, graph: calkit.Graph) -> None:
        self.graph = Deferred(_dgl_graph, graph.adjacency.offsets.int(), graph.adjacency.indices)

    def layer(self, weight: Tensor, bias: Tensor) -> Module:
        return Deferred(_graph_conv, weight.detach(), bias.detach())

    def convolve(self, layer: Module, x: Tensor) -> Tensor:
        return layer(self.graph, x)


class PyG:
    """GCNConv on a normalised CSR matrix, with the transpose kept for the backward pass."""

    def __init__(self, graph: calkit.Graph) -> None:
        self.matrix, self.transposed = torch_csr(graph.normalized), torch_csr(graph.normalized.T)

    def layer(self, weight: Tensor, bias: Tensor) -> Module:
        from torch_geometric.nn import GCNConv

        layer = GCNConv(*weight.shape, normalize=False).to(weight.device)
        layer.load_state_dict({"lin.weight": weight.T, "bias": bias})
        layer.message_and_aggregate = lambda _, x: CsrProduct.apply(self.matrix, self.transposed, x)
        return layer

    def convolve(self, layer: Module, x: Tensor) -> Tensor:
        return layer(x, self.matrix)


class CsrProduct(torch.autograd.Function):
    """torch's CSR product, spared the transposition that its own backward pass makes on every call."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transposed: Tensor, x: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed @ grad.contiguous()


Library = DGL | PyG
LIBRARIES = {"DGL": DGL, "PyG": PyG}
