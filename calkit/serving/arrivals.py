"""The arguments that describe new nodes, checked."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit.calibration.file_format import SavedScorer
from calkit.errors import InputError
from calkit.graph.features import as_features
from calkit.graph.weights import HEAVIEST, first_wrong, wrong_weight
from calkit.ops.csr import Csr
from calkit.utils import checks


@dataclass(frozen=True)
class Arrivals:
    """As in `calkit.NewNodes`, but `scores` are the whole task's, in the type in which they came."""

    scores: Tensor
    features: Tensor | Csr | None
    owners: Tensor
    neighbours: Tensor
    weights: Tensor | None

    @staticmethod
    def of(facts: SavedScorer, scores: Tensor, features: Any, neighbours: Any, weights: Any) -> "Arrivals":
        """What the scorer does not read is not checked."""
        if not facts.reads_graph:
            none = torch.empty(0, dtype=torch.int64)
            return Arrivals(scores, None, none, none, None)
        table = _features(facts, features, len(scores)) if facts.features else None
        return Arrivals(scores, table, *_edges(facts, neighbours, weights, len(scores)))


def as_existing(nodes: Any, count: int, name: str) -> Tensor:
    """Numbers of nodes, in their order and with their repeats."""
    numbers = checks.as_tensor(sorted(nodes) if isinstance(nodes, set | frozenset) else nodes, name).cpu()
    if numbers.dtype == torch.bool and name == "nodes":
        return checks.as_nodes(numbers, count, name, allow_empty=True)
    if numbers.ndim > 1 or numbers.dtype == torch.bool:
        raise InputError(f"{name} must be a flat list of nodes' numbers, not {nodes!r:.60}.")
    numbers = checks.as_integers(numbers, name).long().reshape(-1)
    listed = numbers.numpy()
    if len(listed) and not 0 <= listed.min() <= listed.max() < count:
        node = listed.min() if listed.min() < 0 else listed.max()
        raise InputError(f"{name} has the node {node}, but the graph has {count} nodes, numbered from 0.")
    return numbers


def _features(facts: SavedScorer, given: Any, count: int) -> Tensor | Csr:
    """Stored as the graph's are, since dense and sparse features are scaled differently."""
    if given is None:
        raise InputError(f"New nodes need their {facts.features} features. Pass features=.")
    is_sparse = hasattr(given, "tocsr") or isinstance(given, Csr) or getattr(given, "is_sparse", False)
    is_sparse = is_sparse or (isinstance(given, Tensor) and given.layout != torch.strided)
    table = as_features(given) if is_sparse else checks.as_tensor(given, "features").float()
    if table is None or tuple(table.shape) != (count, facts.features):
        shape = [count, 0] if table is None else list(table.shape)
        raise InputError(f"features has the shape {shape}, but {[count, facts.features]} is needed.")
    table = table.to("cpu")
    if isinstance(table, Csr):
        return table if facts.sparse else table.to_dense()
    checks.require_finite(table, "features")
    return Csr.from_dense(table) if facts.sparse else table.contiguous()


def _lists(given: Any, count: int, name: str) -> list[Any]:
    if isinstance(given, Sized) and len(given) == count:
        lists = list(given)  # type: ignore[call-overload]
        if all(isinstance(each, Sized) and getattr(each, "ndim", 1) for each in lists):
            return lists
    raise InputError(
        f"{name} must have a list for each new node, and the logits have {count} rows. "
        "For two new nodes, write neighbours=[[3, 17], [5]]; for one without edges, [[]]."
    )


def _edges(facts: SavedScorer, neighbours: Any, weights: Any, count: int) -> tuple[Tensor, Tensor, Any]:
    """Repeated edges are merged, as in a `Graph`."""
    lists = [as_existing(each, facts.nodes, "neighbours") for each in _lists(neighbours, count, "neighbours")]
    sizes = [len(each) for each in lists]
    keys = np.repeat(np.arange(count) * facts.nodes, sizes) + np.concatenate([each.numpy() for each in lists])
    values = _weights(facts, weights, sizes)
    if values is None:
        keys, merged = np.unique(keys), None
    else:
        keys, places = np.unique(keys[values > 0], return_inverse=True)
        totals = np.bincount(places, values[values > 0], len(keys)) / facts.usual_weight
        merged = torch.from_numpy(totals.clip(np.finfo(np.float32).tiny, HEAVIEST).astype(np.float32))
    return torch.from_numpy(keys // facts.nodes), torch.from_numpy(keys % facts.nodes), merged


def _weights(facts: SavedScorer, given: Any, sizes: list[int]) -> np.ndarray | None:
    if given is None and facts.weighted and any(sizes):
        raise InputError("The graph has edge weights, so new edges need theirs. Pass edge_weights=.")
    if given is None or not facts.reads_weights:
        return None
    lists = [checks.as_tensor(each, "edge_weights") for each in _lists(given, len(sizes), "edge_weights")]
    if [each.shape for each in lists] != [(size,) for size in sizes]:
        raise InputError("edge_weights must have a number for each entry of neighbours.")
    values = np.concatenate([each.cpu().double().numpy() for each in lists])
    if (edge := first_wrong(values)) is not None:
        raise InputError(wrong_weight(f"New edge {edge}", values[edge]))
    return values
