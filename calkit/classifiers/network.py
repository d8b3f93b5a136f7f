"""What the training loop needs of a node classifier, and PyG's models in that form."""

import torch
from torch import Tensor
from torch.nn import Module

from calkit.calibration.model_calls import arguments_from
from calkit.classifiers.loop import checked_logits
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.ops.csr import Csr
from calkit.utils.memory import require_memory
from calkit.utils.pyg import require_pyg


def context_of(graph: Graph) -> Context:
    """A classifier's input has no logits yet. It has the nodes of all types."""
    graph = graph.merged()
    return Context(graph, torch.empty(graph.num_nodes, 0, dtype=torch.float32, device=graph.device))


class Network(Module):
    """`network(graph)` gives the [N, K] logits. A subclass adds `logits`."""

    edge_weights = True  # the released code's networks ignore them

    def forward(self, graph: Graph) -> Tensor:
        seen = graph if self.edge_weights else graph.without_weights()
        return self.logits(Batch(context_of(seen), once=True))[: graph.num_nodes]

    def logits(self, batch: Batch) -> Tensor:
        """[batch.size, K]: those of `batch.rows`."""
        raise NotImplementedError


class PyGNetwork(Network):
    """`model` takes `x`, `edge_index` and perhaps `edge_weight`, or a `Data` that has them."""

    def __init__(self, model: Module, classes: int) -> None:
        super().__init__()
        require_pyg("A classifier that is not a calkit.classifiers.Network")
        self.model, self.classes = model, classes

    def adapt(self, context: Context) -> None:
        """Layers with -1 input channels make their weights in the first pass, which must precede training."""
        with torch.no_grad():
            self.eval().logits(Batch(context))

    def logits(self, batch: Batch) -> Tensor:
        from torch_geometric.data import Data

        # A new Data for each pass, since a model may assign to its attributes.
        data = Data(**batch.context.cached(_pyg_inputs))
        args, kwargs = arguments_from(data, self.model, strict=False)
        return batch.take(checked_logits(self.model(*args, **kwargs), batch.graph.num_nodes, self.classes))


def _pyg_inputs(context: Context) -> dict[str, Tensor]:
    """As in PyG's datasets: dense features, and no self loops, which the layers that want them add."""
    graph, features = context.graph, context.graph.features
    if features is None:
        raise InputError("A PyG model takes the nodes' features, but the graph has none. Use gcn.")
    if isinstance(features, Csr):
        require_memory(4.0 * graph.num_nodes * graph.num_features, graph.device, "Making the features dense")
    between = graph.edge_index[0] != graph.edge_index[1]
    inputs = {"x": features.to_dense(), "edge_index": graph.edge_index[:, between]}
    return inputs if graph.weights is None else inputs | {"edge_weight": graph.weights[between]}
