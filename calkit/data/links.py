"""Pairs of a graph's nodes with a label each, and how such pairs are made from the graph's edges."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from calkit.data.splits import Split, random_split
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import undirected_edges
from calkit.ops.csr import Csr
from calkit.task import Task

Negatives = Literal["random", "hard"]
CALIBRATION_SHARE, TEST_SHARE = 0.05, 0.1  # of the edges, as in Kipf and Welling 2016
_WALKS, _DRAWS = 10, 200  # tries for a negative: by a walk, and in all


@dataclass(frozen=True)
class Links:
    """`labels` has a row for each of the [2, M] `pairs`. `partition` is their split, if they have one."""

    name: str
    graph: Graph
    pairs: Tensor
    labels: Tensor
    classes: int
    generated: bool = False
    partition: Split | None = None
    # What the shifts ask of a set of graphs or of nodes.
    sizes: ClassVar[None] = None
    degrees: ClassVar[None] = None
    other_resolution: ClassVar[None] = None

    @property
    def task(self) -> Task:
        return Task.of(self.labels.ndim == 2, "pair")

    def to(self, device: torch.device | str) -> "Links":
        """With the graph on `device`."""
        return self if self.graph is None else replace(self, graph=self.graph.to(device))

    def usual_split(self, seed: int) -> Split:
        return self.partition or random_split(self.labels, seed)

    def around(self, items: Tensor) -> tuple["Links", Tensor]:
        """The data that it takes to score `items`, and their numbers in it."""
        return self, items


def split_edges(graph: Graph, negatives: Negatives = "random", seed: int = 0) -> Links:
    """Takes 5% of the edges out for calibration and 10% for testing, and adds a non-edge for each.

    A "random" one is any pair. A "hard" one keeps an end of its edge, and lies two or three steps from it.
    Edges count as undirected. The result's graph has the other 85%.
    """
    if negatives not in ("random", "hard"):
        raise InputError(f"negatives must be 'random' or 'hard', but it is {negatives!r}.")
    if graph.types is not None:
        raise InputError("Only a graph with one type of node and of edge can be split for links.")
    draws, whole = np.random.default_rng(seed), graph.cached(undirected_edges).to("cpu")
    edges = np.stack([whole.rows_of_entries().numpy(), whole.indices.numpy()])
    order = draws.permutation(np.flatnonzero(edges[0] < edges[1]))
    fitted, tested = int(CALIBRATION_SHARE * len(order)), int(TEST_SHARE * len(order))
    if not fitted:
        raise InputError(f"The graph has {len(order)} edges, which are too few to hold some out.")
    held, kept = np.split(order, [fitted + tested])
    weights = None if whole.values is None else whole.values.numpy()[kept] * graph.usual_weight
    rest = Graph(edges[:, kept], graph.num_nodes, weights=weights, undirected=True).with_features(
        graph.features
    )
    positives = draws.permuted(edges[:, held], axis=0)
    pairs = np.stack([positives, _non_edges(whole, positives[0], rest, negatives, draws)], 2).reshape(2, -1)
    rows = torch.arange(pairs.shape[1])
    split = Split(rows[:0], rows[: 2 * fitted], rows[2 * fitted :])
    return Links("links", rest.to(graph.device), torch.from_numpy(pairs), 1 - rows % 2, 2, partition=split)


def _non_edges(whole: Csr, ends: np.ndarray, rest: Graph, kind: Negatives, draws: Any) -> np.ndarray:
    """Distinct pairs that `whole` lacks, one for each of `ends`. Walks follow the edges of `rest`."""
    nodes, pairs, waiting = whole.shape[0], np.zeros((2, len(ends)), np.int64), np.arange(len(ends))
    edges = whole.rows_of_entries().numpy() * nodes + whole.indices.numpy()
    found = np.empty(0, np.int64)
    for attempt in range(_DRAWS):
        u, v = draws.integers(nodes, size=(2, len(waiting)))
        if kind == "hard" and attempt < 2 * _WALKS:  # an end with no one near gets a far node instead
            u = ends[waiting]
            v = _walked(rest.cached(undirected_edges), u, draws) if attempt < _WALKS else v
        keys, first = np.unique(np.minimum(u, v) * nodes + np.maximum(u, v), return_index=True)
        is_edge = edges[edges.searchsorted(keys).clip(max=len(edges) - 1)] == keys
        is_new = ~is_edge & ~np.isin(keys, found) & (u != v)[first]
        new, found = first[is_new], np.concatenate([found, keys[is_new]])
        pairs[:, waiting[new]] = u[new], v[new]
        if not len(waiting := np.delete(waiting, new)):
            return pairs
    raise InputError("Nearly all pairs of the graph's nodes are edges, so there are too few negatives.")


def _walked(edges: Csr, start: np.ndarray, draws: Any) -> np.ndarray:
    """Where a random walk of two or three steps ends."""
    offsets, indices, here = edges.offsets.numpy(), edges.indices.numpy(), start.copy()
    for goes_on in (True, True, draws.random(len(start)) < 0.5):
        moving = (offsets[here + 1] > offsets[here]) & goes_on
        here[moving] = indices[draws.integers(offsets[here[moving]], offsets[here[moving] + 1])]
    return here
