"""What the plots need from one fitted calibrator, small enough to keep with every row of results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from calkit.metrics import Bins, read_predictions
from calkit.task import Task

if TYPE_CHECKING:
    from calkit.graph import Graph

# Up to this size a graph gets a picture, of at most so many of its nodes and edges.
SMALL_GRAPH_NODES, SMALL_GRAPH_EDGES = 20_000, 1_000_000
DRAWN_NODES, DRAWN_EDGES = 400, 1_200
_EPOCHS_KEPT = 50


def diagnostics(
    probs: Any,
    labels: Any,
    nodes: Any = None,
    graph: "Graph | None" = None,
    *,
    pairs: Any = None,
    weights: Any = None,
    multilabel: bool = False,
    details: Mapping[str, Tensor] | None = None,
    history: Mapping[str, Tensor] | None = None,
    expert_names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Bin the predictions at `nodes` for the plot functions, as plain lists that JSON can hold.

    With two classes or several labels they are of P(positive), and otherwise of the confidence.
    `details`, `history` and `expert_names` are a mixture's, and add the plots of its experts.
    """
    predictions = read_predictions(labels, probs, None, nodes, graph, Task.of(multilabel), weights, pairs)
    forecasts = predictions.positives or predictions.forecasts
    data: dict[str, Any] = {
        "multilabel": multilabel,
        "reliability": _totals([forecast.width_bins for forecast in forecasts]),
    }
    if predictions.positives:
        data["positive"] = _totals([forecast.fine_bins for forecast in forecasts])
    if graph is not None:
        degrees = sum(forecast.degree_bins.sums(forecast.degree) for forecast in forecasts)
        data["degree"] = _totals([forecast.degree_bins for forecast in forecasts])
        data["degree"]["degree"] = _listed(degrees)
    if expert_names:
        data["experts"] = {"names": list(expert_names)}
        if details and "expert_indices" in details:
            data["experts"] |= _selection(details, len(expert_names), graph if pairs is None else None)
        if history and len(history.get("gate_weights", ())):
            data["experts"] |= _gate_history(history["gate_weights"])
    return data


def _listed(values: Any, decimals: int = 4) -> list[Any]:
    return np.asarray(values, dtype=np.float64).round(decimals).tolist()


def _totals(binnings: list[Bins]) -> dict[str, list[float]]:
    """Sums, not means, so that labels and runs can be pooled by adding."""
    totals = {
        "count": sum(bins.sums() for bins in binnings),
        "probability": sum(bins.sums(bins.probability) for bins in binnings),
        "outcome": sum(bins.sums(bins.outcome) for bins in binnings),
        "rows": sum(replace(bins, weights=None).sums() for bins in binnings),
    }
    # A rare class's probabilities need the decimals.
    return {key: _listed(total, decimals=8) for key, total in totals.items()}


def _selection(details: Mapping[str, Tensor], experts: int, graph: "Graph | None") -> dict[str, Any]:
    order = details["expert_weights"].argsort(dim=1, descending=True, stable=True)[:, :2]
    choices = details["expert_indices"].long().gather(1, order).cpu().numpy().T
    selection: dict[str, Any] = {
        "selected": [_listed(np.bincount(choice, minlength=experts) / len(choice)) for choice in choices]
    }
    has_own_edges = graph is not None and graph.merged() is graph
    if (
        graph is not None
        and has_own_edges
        and graph.num_nodes <= SMALL_GRAPH_NODES
        and graph.num_edges <= SMALL_GRAPH_EDGES
    ):
        nodes, edges = graph.cached(_drawn_part)
        selection["graph"] = {"nodes": graph.num_nodes, "edges": edges, "expert": choices[0][nodes].tolist()}
    return selection


def _drawn_part(graph: "Graph") -> tuple[np.ndarray, list[list[int]]]:
    """A tiny graph whole, or else the surroundings of a typical node; and the edges among those nodes."""
    from scipy.sparse import csgraph, tril

    adjacency = graph.without_weights().adjacency.to_scipy()
    adjacency = (adjacency + adjacency.T).tocsr()
    nodes = np.arange(graph.num_nodes)
    if len(nodes) > DRAWN_NODES or tril(adjacency, -1).nnz > DRAWN_EDGES:
        component = csgraph.connected_components(adjacency)[1]
        nodes = nodes[component == np.bincount(component).argmax()]
        start = nodes[np.diff(adjacency.indptr)[nodes].argsort(kind="stable")[len(nodes) // 2]]
        nodes = csgraph.breadth_first_order(adjacency, start, return_predecessors=False)[:DRAWN_NODES]
    to_earlier = tril(adjacency[nodes][:, nodes], -1, format="csr")
    kept = to_earlier.indptr.searchsorted(DRAWN_EDGES, "right") - 1
    return nodes[:kept], [ends.tolist() for ends in to_earlier[:kept].nonzero()]


def _gate_history(weights: Tensor) -> dict[str, Any]:
    epochs = np.unique(np.linspace(0, len(weights) - 1, _EPOCHS_KEPT).round().astype(int))
    return {"epoch": (epochs + 1).tolist(), "gate_weights": _listed(weights.cpu().numpy()[epochs].T)}
