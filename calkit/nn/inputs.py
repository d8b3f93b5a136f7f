"""The inputs that most experts read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.context import Context, Shapes
from calkit.nn.stacked import Input
from calkit.ops.csr import Csr


def centred_logits(context: Context) -> Tensor:
    """Adding a constant to a node's logits changes no probability, so it must change no temperature."""
    return context.logits - context.logits.mean(1, keepdim=True)


def node_features(context: Context) -> Tensor | Csr:
    """The graph's features, or an error that says that the calibrator needs them."""
    if context.graph.features is None:
        raise InputError("This calibrator reads the nodes' features, but the graph has none.")
    return context.graph.features


def logits_input(shapes: Shapes) -> Input:
    """The classifier's logits, less each node's mean."""
    return Input(centred_logits, shapes.classes, standardize=True)


def features_input(shapes: Shapes) -> Input:
    """The nodes' features. Sparse ones stay sparse."""
    if not shapes.features:
        raise InputError("An expert or gate reads the nodes' features, but the graph has none.")
    return Input(node_features, shapes.features, standardize=True)


def graph_input(function: Callable[[Graph], Tensor], width: int = 1) -> Input:
    """`function(graph)`, [N] or [N, width]. It runs once for each graph, however many fits use it."""
    return Input(_OfGraph(function), width, standardize=True)


@dataclass(frozen=True)
class _OfGraph:
    function: Callable[[Graph], Tensor]

    def __call__(self, context: Context) -> Tensor:
        values = torch.as_tensor(context.graph.cached(self.function)).detach().to(context.logits)
        return values[:, None] if values.ndim == 1 else values
