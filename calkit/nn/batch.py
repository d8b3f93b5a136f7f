"""The nodes at which an output is wanted, and the least of the graph that it takes to compute it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from calkit.graph import Graph
from calkit.nn.context import Context
from calkit.nn.convolution import convolve
from calkit.ops import Term
from calkit.ops.csr import Csr
from calkit.utils.caching import Caching

_CHUNK = 1 << 22  # entries at a time, since indexing copies them to int64
_NEARLY_ALL = 0.9  # with more of the nodes than this, cutting out the rest saves nothing


class Neighbourhood(Caching):
    """The neighbours of some batches' rows, and what those batches share."""

    def __init__(self, context: Context, rows: Sequence[Tensor | None]) -> None:
        self.context, self.rows = context, rows
        self.reused: dict[Hashable, Any] = {}

    @cached_property
    def sources(self) -> Tensor | None:
        graph = self.context.graph
        reached = torch.zeros(graph.num_nodes, dtype=torch.bool, device=graph.device)
        for rows in self.rows:
            if rows is None:
                return None
            for indices in graph.adjacency.select(rows).indices.split(_CHUNK):
                reached[indices] = True
        return None if reached.sum() > _NEARLY_ALL * graph.num_nodes else reached.nonzero()[:, 0]


class Batch(Caching):
    """A module's input. `rows` are the sorted indices of the wanted nodes, or None for all of them.

    `once` says that there will be just one pass, so nothing is worth computing ahead.
    """

    def __init__(self, context: Context, rows: Tensor | None = None, *, once: bool = False) -> None:
        self.context, self.rows, self.once = context, rows, once
        self.size = len(context.logits if rows is None else rows)
        self.penalties: list[Tensor] = []  # added to the loss of this pass
        self.details: dict[str, Tensor] = {}  # [rows, ...] tensors for `Prediction.details`
        self.tracked: dict[str, Tensor] = {}  # small tensors for `Calibrator.history`
        self.kept = context.kept if once else None  # in the pass of `prepare`, what new nodes will read
        self._neighbourhood, self._stores_shared = Neighbourhood(context, [rows]), False

    @classmethod
    def pair(cls, context: Context, training: Tensor, stopping: Tensor) -> tuple["Batch", "Batch"]:
        """Batches for a training pass and a stopping pass that take turns, and can use `shared`."""
        first, second = cls(context, training), cls(context, stopping)
        first._neighbourhood = second._neighbourhood = Neighbourhood(context, [training, stopping])
        second._stores_shared = True
        return first, second

    @property
    def graph(self) -> Graph:
        return self.context.graph

    @cached_property
    def logits(self) -> Tensor:
        """[rows, K]. Those of all nodes are `context.logits`."""
        return self.take(self.context.logits)

    @property
    def sources(self) -> Tensor | None:
        """The sorted indices of nodes that include all neighbours of the rows, or None for all nodes."""
        return self._neighbourhood.sources

    @property
    def everywhere(self) -> "Batch":
        """The batch of all nodes, for layers that are more than one hop from the output."""
        return (
            self
            if self.rows is None
            else self._neighbourhood.cached(lambda area: Batch(area.context), key=Batch)
        )

    def keep(self, **tensors: Tensor) -> None:
        """Leaves tensors for `NewNodes.kept`, if this is the pass of `prepare`."""
        if self.kept is not None:
            self.kept.update(tensors)

    def take(self, values: Tensor) -> Tensor:
        """The rows' part of a tensor that has a row for each node. One cut already is returned."""
        return values if self.rows is None or len(values) == self.size else values.index_select(0, self.rows)

    def select(self, constant: Any) -> Any:
        """The rows' part of a tensor or `Csr` that is the same object in every pass. It is cut out once."""
        if self.rows is None:
            return constant
        cut = constant.select if isinstance(constant, Csr) else constant.__getitem__
        return self.cached(lambda _: (constant, cut(self.rows)), key=id(constant))[1]

    def shared[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """compute(), which may depend on the weights and the context, but not on dropout, noise or the rows.

        A stopping pass and the next training pass have the same weights, so they compute it once.
        """
        reused = self._neighbourhood.reused
        if not self._stores_shared:
            return reused.pop(key) if key in reused else compute()
        reused.pop(key, None)
        with torch.enable_grad():
            reused[key] = compute()
        return reused[key]

    def convolve(
        self,
        terms: Sequence[Term],
        bias: Tensor | None = None,
        columns: int | None = None,
        matrix: Csr | None = None,
    ) -> Tensor:
        """A first graph convolution, matrix @ sum(input @ weight) + bias, at `sources` only.

        The inputs have a row for each node. `matrix` is `graph.normalized` unless another is given.
        """
        whole = matrix or self.graph.normalized
        part = self._neighbourhood.cached(lambda area: whole.select(area.sources), key=whole)
        return convolve(part, terms, bias, columns, once=self.once)

    def last_hop(self, states: Tensor, matrix: Csr | None = None) -> Csr:
        """The part of `matrix` (`graph.normalized`) that leads to the rows from `states`, which has a row for
        each of `sources` or for each node."""
        whole = matrix or self.graph.normalized
        everywhere = len(states) == whole.shape[1]
        return self.cached(
            lambda _: whole.select(self.rows, None if everywhere else self.sources), key=(whole, everywhere)
        )
