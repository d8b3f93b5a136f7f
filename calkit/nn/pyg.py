"""PyTorch Geometric's layers as experts."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.nn.inputs import centred_logits
from calkit.ops.csr import Csr


class PyGExpert(Module):
    """Makes an expert of any module `(x, edge_index) -> [N, shapes.outputs]`.

    `x(context)` is computed once, and made dense. `edge_index` includes the graph's self loops. A module
    whose `forward` names `edge_weight` gets the graph's weights too, if it has any. `hops` is how far it
    reads, which lets it score new nodes.
    """

    def __init__(
        self, layers: Module, x: Callable[[Context], Tensor | Csr] = centred_logits, hops: int | None = None
    ) -> None:
        super().__init__()
        self.layers, self.x, self.hops = layers, x, hops

    def adapt(self, context: Context) -> None:
        """Layers with -1 input channels make their weights in the first pass, which must precede training."""
        if any(map(is_lazy, self.parameters())):
            with torch.no_grad():
                self(Batch(context))

    def forward(self, batch: Batch) -> Tensor:
        x = batch.context.cached(lambda context: context.cached(self.x).to_dense(), key=(self.x, "dense"))
        graph = batch.graph
        if graph.weights is not None and takes_edge_weight(self.layers):
            return self.layers(x, graph.edge_index, edge_weight=graph.weights)
        return self.layers(x, graph.edge_index)


def takes_edge_weight(model: Module) -> bool:
    """PyG's own models all have the parameter, and say whether they use it."""
    uses = getattr(model, "supports_edge_weight", True)
    return uses and "edge_weight" in inspect.signature(model.forward).parameters
