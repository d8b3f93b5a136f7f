"""Mini-batches of a graph: telling one from a whole graph, and finding its nodes there."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from calkit.errors import CalibrationWarning, InputError
from calkit.graph import Graph
from calkit.graph.convert import is_hetero_data, is_pyg_data

_SMALLER, _THINNER = 0.25, 0.6  # shares of the fitted graph's nodes, and of its edges per node
_CHECKED_ROWS = 64


def size_of(graph: Graph) -> tuple[int, int]:
    """Its nodes, and its edges beyond one for each node, which is nearly always a self loop."""
    whole = graph.merged()
    return whole.num_nodes, max(whole.num_edges - whole.num_nodes, 0)


def warn_of_a_part(name: str, graph: Graph, fitted: tuple[int, int]) -> None:
    """On a part of a graph, a calibrator misreads what is cut off, and can do worse than a temperature."""
    (nodes, edges), (all_nodes, all_edges) = size_of(graph), fitted
    is_thin = edges * all_nodes < _THINNER * all_edges * nodes
    if nodes < _SMALLER * all_nodes or (nodes < all_nodes and is_thin):
        warnings.warn(
            f"This graph has {nodes:,} nodes and {edges:,} edges, and {name} was fitted on {all_nodes:,} and "
            f"{all_edges:,}. If it is a part of that graph, the result can be worse than temperature "
            "scaling's. Then look its nodes up with prepare(...).predict_proba(nodes), or give a calibrated "
            "model n_id=.",
            CalibrationWarning,
            stacklevel=5,
        )


def store_among(arguments: Sequence[Any], node_type: str | None) -> Any:
    """The part of a PyG `Data` among the arguments that describes the scored nodes, or None."""
    data = next((each for each in arguments if is_pyg_data(each) or is_hetero_data(each)), None)
    return data[node_type] if data is not None and is_hetero_data(data) else data


def ids_of_batch(argument: Any, store: Any, rows: int) -> Tensor | None:
    """The model's own `argument` called n_id, or that of its `Data`, if they are those of a mini-batch."""
    ids = getattr(store, "n_id", None) if argument is None else argument
    if not isinstance(ids, Tensor) or ids.shape != (rows,):
        return None
    # A whole graph is often given the ids 0 to N - 1, and only a loader adds a `batch_size`.
    is_whole = not hasattr(store, "batch_size") and bool((ids == torch.arange(rows, device=ids.device)).all())
    return None if is_whole else ids


def features_among(arguments: Sequence[Any], node_type: str | None, rows: int) -> Tensor | None:
    store = store_among(arguments, node_type)
    tables = [each.get(node_type) if isinstance(each, dict) else each for each in arguments]
    tables = tables if store is None else [getattr(store, "x", None)]
    dense = (each for each in tables if isinstance(each, Tensor) and each.layout == torch.strided)
    return next(
        (each for each in dense if each.is_floating_point() and each.ndim == 2 and len(each) == rows), None
    )


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from (tensor for each in value.values() for tensor in _tensors_in(each))
    elif is_pyg_data(value) or is_hetero_data(value):
        yield from _tensors_in(value.to_dict())


@dataclass
class WholeGraph:
    """A model's arguments on the whole graph, and their scorer, once it is made."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    nodes: int
    options: dict[str, Any]  # for `prepare`
    scorer: Any = None
    _sources: Sequence[tuple[Any, int]] = ()

    def _current(self, model: nn.Module, fitted: Any) -> list[tuple[Any, int]]:
        """What the scorer follows from, with torch's count of the writes to each tensor."""
        given = _tensors_in(dict(enumerate(self.args)) | self.kwargs)
        tensors = (*model.parameters(), *model.buffers(), *given)
        return [(fitted, 0), *((each, 0 if each.is_inference() else each._version) for each in tensors)]

    def note(self, scorer: Any, model: nn.Module, fitted: Any) -> None:
        self.scorer, self._sources = scorer, self._current(model, fitted)

    def is_current(self, model: nn.Module, fitted: Any) -> bool:
        """Not after more training, a checkpoint, another fit of the calibrator, or a change to the data."""
        then, now = self._sources, self._current(model, fitted)
        return [(id(each), count) for each, count in then] == [(id(each), count) for each, count in now]

    def mismatch(self, ids: Tensor, features: Tensor | None, node_type: str | None) -> str | None:
        """Why a batch with these ids and features cannot be from this graph; None if it can."""
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.nodes:
            return f"n_id has numbers outside the whole graph's {self.nodes:,} nodes"
        whole = features_among([*self.args, *self.kwargs.values()], node_type, self.nodes)
        if whole is None or features is None:
            return None
        some = slice(None, None, max(len(ids) // _CHECKED_ROWS, 1))
        theirs = whole[ids[some].to(whole.device)].to(features)
        is_same = theirs.shape[1] == features.shape[1] and torch.allclose(theirs, features[some])
        return None if is_same else "the batch's features are not the whole graph's at its n_id"


def refusal(reason: str) -> InputError:
    return InputError(
        f"The batch cannot be looked up: {reason}. Call prepare(...) once, with the model's arguments "
        "for the whole graph that the batches come from."
    )
