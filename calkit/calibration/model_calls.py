"""Calls a user's model, and finds the graph among its arguments."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.convert import entries_of, is_hetero_data, is_pyg_data, pyg_edges, pyg_weighted_edges
from calkit.graph.weights import NAMES

_EDGE_VALUES = (*NAMES, "edge_attr")


def arguments_from(data: Any, model: nn.Module, strict: bool = True) -> tuple[Sequence[Any], dict[str, Any]]:
    """The attributes of `data` that `forward` names; failing that `data` itself, or x and the edges.

    `strict` is for a model that was trained elsewhere, and so must be given what it was given there.
    """
    inner = _unwrapped(model)
    named = _named_parameters(inner)
    required = [p.name for p in named if p.default is p.empty]
    # Labels are never handed over: a model that reads them would be calibrated on its own answers.
    offered = _attributes(data) | dict.fromkeys(["y", "y_dict", "edge_label"])
    given = {p.name: offered[p.name] for p in named if offered.get(p.name) is not None}
    if required and given.keys() >= set(required):
        if strict:
            _require_weights_passed(data, inner, named, given)
        return (), given
    if len(required) > 2:
        raise InputError(f"The model takes {', '.join(required)}. Pass those as inputs=(...).")
    if len(required) == 1:
        return (data,), {}
    optional = {name: value for name, value in given.items() if name not in required}
    if strict:
        _require_weights_passed(data, inner, named, optional)
    # Two arguments with other names are features and edges. Optional ones of those names are already there.
    return (offered.get("x"), offered["edge_index"]), {
        k: v for k, v in optional.items() if k not in [p.name for p in named[:2]]
    }


def _attributes(data: Any) -> dict[str, Any]:
    """Those of a `HeteroData` are dicts, which `to_hetero`'s models name without the suffix."""
    if not is_hetero_data(data):
        return {**data.to_dict(), "edge_index": pyg_edges(data)}
    found = {name: data.collect(name, allow_empty=True) for name in data.keys()}  # noqa: SIM118
    found["edge_index"] = {key: pyg_edges(store) for key, store in data.edge_items()}
    return found | {f"{name}_dict": values for name, values in found.items()}


def needs_several(model: nn.Module) -> bool:
    """Whether it has several required parameters, so that it cannot take a `Data` alone."""
    return sum(each.default is each.empty for each in _named_parameters(_unwrapped(model))) > 1


def takes(model: nn.Module, name: str) -> bool:
    return any(parameter.name == name for parameter in _named_parameters(_unwrapped(model)))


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


def evaluated(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            output = model.eval()(*args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
    return output


def scores_in(output: Any, node_type: str | None) -> Tensor:
    if node_type is not None and isinstance(output, Mapping):
        if node_type not in output:
            raise InputError(f"The model returned nothing for {node_type!r}, only for {list(output)}.")
        output = output[node_type]
    if not isinstance(output, Tensor) or output.ndim not in (1, 2, 3):
        came = (
            f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        )
        raise InputError(
            f"The model must return one tensor with a row per node or graph, but returned {came}. "
            "Wrap it in a module whose forward returns just the logits."
        )
    return output


class Call:
    """A model's arguments. If `weighted`, one that is called weights gives those of the edges.

    With a `node_type`, they are a `HeteroData` or dicts by type and by relation.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        weighted: bool,
        node_type: str | None,
    ) -> None:
        self.arguments, self.weighted, self.node_type = [*args, *kwargs.values()], weighted, node_type
        names = [parameter.name for parameter in _named_parameters(_unwrapped(model))]
        self.named = dict(zip(names, args, strict=False)) | kwargs

    def take_pairs(self, rows: int, fixed: Graph | None = None) -> tuple[Tensor, int]:
        """A link predictor's pairs, which then no longer pass for edges; and the number of nodes."""
        if (data := next(filter(is_pyg_data, self.arguments), None)) is not None:
            return getattr(data, "edge_label_index", None), data.num_nodes  # type: ignore[return-value]
        # The edges may be as many as the pairs, but they come first.
        found = [v for v in self.named.values() if isinstance(v, Tensor) and v.shape == (2, rows)]
        if (pairs := self.named.get("edge_label_index", found[-1] if found else None)) is None:
            raise InputError(
                f"The model returned {rows} rows, but none of its arguments has [2, {rows}] pairs."
            )
        del self.arguments[next(place for place, value in enumerate(self.arguments) if value is pairs)]
        tensors = [value for value in self.arguments if isinstance(value, Tensor)]
        if sizes := [len(value) for value in tensors if value.ndim == 2 and value.is_floating_point()]:
            return pairs, sizes[0]
        numbers = [value for value in (pairs, *tensors) if value.numel() and not value.is_floating_point()]
        return pairs, fixed.num_nodes if fixed else max(int(value.max()) for value in numbers) + 1

    def graph(self, rows: int, fixed: Graph | None = None) -> Graph | None:
        """The graph that the model was given; None if it got no edges or, as in pooling, rows are not nodes.

        `fixed` supplies the edges or just their weights, and features too if the arguments have none.
        """
        if self.node_type is not None:
            return self._typed(self.node_type, rows, fixed)
        if (data := next(filter(is_pyg_data, self.arguments), None)) is not None:
            if data.num_nodes != rows or pyg_edges(data) is None:
                return None
            edge_index, weights = pyg_weighted_edges(data, None if self.weighted else False)
            return Graph(edge_index, rows, _edges_and_features([data.x], rows)[1], weights=weights)
        edges, features = _edges_and_features(self.arguments, rows)
        if fixed is None or fixed.num_nodes != rows:
            return self._shown(edges, rows, features)
        if fixed.without_weights() is not fixed and any(_is_edges(value, rows) for value in self.arguments):
            shown = self._shown(edges, rows, features)
            if shown is None or not _only_adds_weights(fixed, shown):
                return shown
        return fixed if features is None else fixed.with_features(features)

    def _typed(self, node_type: str, rows: int, fixed: Graph | None) -> Graph | None:
        if (data := next(filter(is_hetero_data, self.arguments), None)) is not None:
            return Graph.from_pyg(data, node_type=node_type, weights=None if self.weighted else False)
        dicts = [value for value in self.arguments if _is_dict_of_arrays(value)]
        tables = next((value for value in dicts if isinstance(next(iter(value)), str)), {})
        edges = next((value for value in dicts if isinstance(next(iter(value)), tuple)), None)
        if edges is None:
            return fixed.with_features(tables[node_type]) if fixed and node_type in tables else fixed
        entries = {key: entries_of(value) for key, value in edges.items()}
        named = (self.named.get(name + suffix) for name in NAMES for suffix in ("", "_dict"))
        weights = {key: values for key, (_, values) in entries.items()} | dict(
            next(filter(_is_dict_of_arrays, named), {})
        )
        ends = {key: edge_index for key, (edge_index, _) in entries.items()}
        shown = Graph.from_relations(
            ends, node_type, {node_type: rows}, tables, weights=weights if self.weighted else {}
        )
        return fixed.with_features(shown.features) if fixed and _only_adds_weights(fixed, shown) else shown

    def _shown(self, edges: Any, rows: int, features: Tensor | None) -> Graph | None:
        edge_index, values = entries_of(edges)
        if edges is None or (edge_index.numel() and edge_index.max() >= rows):
            return None
        named = (self.named.get(name) for name in NAMES)
        weights = next(
            (w for w in named if isinstance(w, Tensor) and w.numel() == edge_index.shape[1]), values
        )
        return Graph(edge_index, rows, features, weights=weights if self.weighted else None)

    def unseen_edges(self, data: Any, rows: int) -> Graph | None:
        """The graph of `data`, if rows are its nodes and the arguments may not show its edges or weights."""
        weights = None if self.weighted else False
        if self.node_type is not None:
            graph, shown = Graph.from_pyg(data, node_type=self.node_type, weights=weights), self.graph(rows)
            return graph if shown is None or _only_adds_weights(graph, shown.without_weights()) else None
        if data.num_nodes != rows or pyg_edges(data) is None or any(map(is_pyg_data, self.arguments)):
            return None
        has_edges = any(_is_edges(value, rows) for value in self.arguments)
        if has_edges and pyg_weighted_edges(data, weights)[1] is None:
            return None
        graph, shown = Graph.from_pyg(data, weights=weights), self.graph(rows)
        if shown is not None and shown.without_weights().fingerprint == graph.without_weights().fingerprint:
            return graph if _only_adds_weights(graph, shown.without_weights()) else None
        return None if has_edges else graph


def _is_dict_of_arrays(value: Any) -> TypeGuard[Mapping[Any, Any]]:
    return (
        isinstance(value, Mapping) and bool(value) and all(hasattr(each, "size") for each in value.values())
    )


def _only_adds_weights(graph: Graph, shown: Graph) -> bool:
    return graph.fingerprint != shown.fingerprint == graph.without_weights().fingerprint


def _edges_and_features(arguments: Sequence[Any], rows: int) -> tuple[Any, Tensor | None]:
    tables = [
        value for value in arguments if isinstance(value, Tensor) and value.ndim == 2 and len(value) == rows
    ]
    edges = next((value for value in reversed(arguments) if _is_edges(value, rows)), None)
    dense = tables[-1] if edges is None and len(tables) > 1 and tables[-1].shape[1] == rows else None
    features = next((table for table in tables if table is not edges and table is not dense), None)
    # A dense matrix has nearly always been normalised, so its entries are not taken for weights.
    return edges if dense is None else (dense != 0).to_sparse(), features


def _is_edges(value: Any, rows: int) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "to_torch_sparse_coo_tensor")
    if value.layout != torch.strided:
        return value.shape == (rows, rows)
    return value.ndim == 2 and len(value) == 2 and not value.is_floating_point()
