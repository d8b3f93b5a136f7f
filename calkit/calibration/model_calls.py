"""Calls a user's model, and finds the graph among its arguments."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.convert import edge_index_of, is_pyg_data, pyg_edges

_EDGE_VALUES = ("edge_weight", "edge_weights", "edge_attr", "weight", "weights")


def arguments_from(data: Any, model: nn.Module) -> tuple[Sequence[Any], dict[str, Any]]:
    """The attributes of `data` that `forward` names; failing that `data` itself, or x and the edges."""
    inner = _unwrapped(model)
    named = _named_parameters(inner)
    required = [p.name for p in named if p.default is p.empty]
    edges = pyg_edges(data)
    # Labels are never handed over: a model that reads them would be calibrated on its own answers.
    offered = {**data.to_dict(), "edge_index": edges, "y": None}
    given = {p.name: offered[p.name] for p in named if offered.get(p.name) is not None}
    if required and given.keys() >= set(required):
        _require_weights_passed(data, inner, named, given)
        return (), given
    if len(required) > 2:
        raise InputError(f"The model takes {', '.join(required)}. Pass those as inputs=(...).")
    if len(required) == 1:
        return (data,), {}
    optional = {name: value for name, value in given.items() if name not in required}
    _require_weights_passed(data, inner, named, optional)
    # Two arguments with other names are features and edges. Optional ones of those names are already there.
    return (data.x, edges), {k: v for k, v in optional.items() if k not in [p.name for p in named[:2]]}


def _named_parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [
            inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty)
            for a in arguments
        ]
    parameters = inspect.signature(model.forward).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _unwrapped(model: nn.Module) -> nn.Module:
    """torch.compile, DataParallel and their like have one child, which gets whatever they are given."""
    children = list(model.children())
    passes_on = hasattr(model, "_orig_mod") or (len(children) == 1 and not _named_parameters(model))
    return _unwrapped(children[0]) if passes_on else model


def _require_weights_passed(
    data: Any, model: nn.Module, named: list[inspect.Parameter], given: dict[str, Any]
) -> None:
    """A model would run without complaint if its edge weights were stored under another name."""
    # PyG's own models have both parameters, and say which of them they use.
    used = [p.name for p in named if p.name in _EDGE_VALUES and getattr(model, f"supports_{p.name}", True)]
    values = {name: data[name] for name in _EDGE_VALUES if isinstance(getattr(data, name, None), Tensor)}
    stored = [name for name, value in values.items() if value.numel() == data.num_edges]
    if used and stored and not given.keys() & set(used):
        raise InputError(
            f"The model takes {used[0]}, and data has {stored[0]} instead. If the model was trained with "
            f"them, pass all its arguments, as in inputs=(data.x, data.edge_index, data.{stored[0]}). "
            "If not, pass inputs=(data.x, data.edge_index)."
        )


def evaluated(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            output = model.eval()(*args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(output, Tensor) or output.ndim not in (1, 2, 3):
        came = (
            f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        )
        raise InputError(
            f"The model must return one tensor with a row per node or graph, but returned {came}. "
            "Wrap it in a module whose forward returns just the logits."
        )
    return output


def graph_among(arguments: Sequence[Any], rows: int, fixed: Graph | None = None) -> Graph | None:
    """The graph that a model was given; None if it got no edges or, as in pooling, its rows are not nodes.

    `fixed` supplies the edges, and features too if the arguments have none.
    """
    if (data := next(filter(is_pyg_data, arguments), None)) is not None:
        return graph_among([data.x, pyg_edges(data)], rows) if data.num_nodes == rows else None
    tables = [
        value for value in arguments if isinstance(value, Tensor) and value.ndim == 2 and len(value) == rows
    ]
    edges = next((value for value in reversed(arguments) if _is_edges(value, rows)), None)
    dense = tables[-1] if edges is None and len(tables) > 1 and tables[-1].shape[1] == rows else None
    features = next((table for table in tables if table is not edges and table is not dense), None)
    if fixed is not None and fixed.num_nodes == rows:
        return fixed if features is None else fixed.with_features(features)
    if edges is None and dense is None:
        return None
    edge_index = edge_index_of(edges if dense is None else dense.to_sparse())
    return None if edge_index.numel() and edge_index.max() >= rows else Graph(edge_index, rows, features)


def unseen_edges(data: Any, arguments: Sequence[Any], rows: int) -> Graph | None:
    """The graph of `data`, if the model's rows are its nodes and the arguments do not show those edges."""
    if data.num_nodes != rows or pyg_edges(data) is None:
        return None
    if any(is_pyg_data(value) or _is_edges(value, rows) for value in arguments):
        return None
    graph, shown = Graph.from_pyg(data), graph_among(arguments, rows)
    return None if shown is not None and shown.fingerprint == graph.fingerprint else graph


def _is_edges(value: Any, rows: int) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "to_torch_sparse_coo_tensor")
    if value.layout != torch.strided:
        return value.shape == (rows, rows)
    return value.ndim == 2 and len(value) == 2 and not value.is_floating_point()
