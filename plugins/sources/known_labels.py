"""What the sources of evidence read: the graph taken as undirected, the known labels and the predictions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from calkit import Batch, Context, Csr, Graph
from calkit.nn import looped_adjacency, originals

FOLDS = 6


def fixed_draws() -> torch.Generator:
    """Random numbers that are the same in every call, and leave the global generator alone."""
    return torch.Generator().manual_seed(0)


def reused[Value](
    holder: Graph | Context, key: Hashable, labels: Tensor, compute: Callable[[], Value]
) -> Value:
    """compute(), unless the last call with this holder and key had the same labels."""
    latest: list[Any] = holder.cached(lambda _: [None], key=(reused, key))
    found = latest[0]
    if found is None or not found[0].equal(labels):
        found = latest[0] = labels.clone(), compute()
    return found[1]


def both_ways(graph: Graph) -> Csr:
    """The symmetric adjacency, with a self loop of weight 1 at each node. Use through `graph.cached`."""
    if graph.weights is not None:
        return _weighted_both_ways(graph)
    matrix = looped_adjacency(graph)
    # Freivalds's test spares the transpose: V' A V is exact for these small integers, and symmetric if A is.
    probes = torch.randint(4, (graph.num_nodes, 12), generator=fixed_draws()).to(graph.device)
    form = probes.double().T @ (matrix @ probes.float()).double()
    if form.equal(form.T):
        return matrix
    return Graph(graph.edge_index, graph.num_nodes, undirected=True).adjacency


def _weighted_both_ways(graph: Graph) -> Csr:
    matrix, reverse, nodes = graph.adjacency, graph.adjacency.T, graph.num_nodes
    is_symmetric = matrix.indices.equal(reverse.indices) and matrix.entry_values().equal(
        reverse.entry_values()
    )
    if not is_symmetric or _is_loop(matrix).sum() < nodes:
        matrix = Graph(graph.edge_index, nodes, weights=graph.weights, undirected=True).adjacency
    return Csr(
        matrix.offsets, matrix.indices, nodes, damped(matrix.entry_values()).masked_fill_(_is_loop(matrix), 1)
    )


def damped(weights: Tensor) -> Tensor:
    """However heavy its edge, a neighbour is one witness: beyond the usual weight, the logarithm counts."""
    return torch.where(weights > 1, 1 + weights.log(), weights)


def _is_loop(matrix: Csr) -> Tensor:
    return matrix.indices == matrix.rows_of_entries()


def between(graph: Graph) -> Csr:
    """`both_ways` with self loops of weight 0. Subtracting them later would leave a trace of rounding."""
    matrix = graph.cached(both_ways)
    values = matrix.entry_values().masked_fill(_is_loop(matrix), 0)
    return Csr(matrix.offsets, matrix.indices, graph.num_nodes, values)


def there_and_back(graph: Graph) -> Csr:
    """`between`, with each weight squared."""
    matrix = graph.cached(between)
    return Csr(matrix.offsets, matrix.indices, graph.num_nodes, matrix.entry_values().square())


def degrees(graph: Graph) -> Tensor:
    """[N, 1]: the number of neighbours, or their total weight. A node's self loop does not add to it."""
    if graph.weights is None:
        return graph.cached(both_ways).offsets.diff()[:, None] - 1.0
    return graph.cached(between) @ graph.weights.new_ones(graph.num_nodes, 1)


def spreading(graph: Graph) -> Csr:
    """`both_ways`, with the weights of a graph convolution."""
    adjacency = graph.cached(both_ways)
    scale = (graph.cached(degrees)[:, 0] + 1).rsqrt()
    return adjacency.scaled(scale, scale)


@dataclass
class KnownLabels:
    """Evidence is wanted for the rows of `batch`, whose logits z stand for softmax(z / temperature + bias).

    `given` replaces the context's known labels. `originals` has the node that stands for each of its copies.
    `train` only saves time: the folds of a cross-validation share those nodes' labels, and so some sums.
    """

    batch: Batch
    temperature: Tensor | float = 1.0
    bias: Tensor | float = 0.0
    given: Tensor | None = None
    originals: Tensor | None = None
    train: Tensor | None = None

    def of_training_nodes(self) -> Self:
        known, train = self.known, self.batch.context.train
        return replace(self, given=torch.full_like(known, -1).index_copy_(0, train, known[train]))

    def without_copies(self) -> Self:
        """A copy of a node would show the node its own label, so only one of them keeps it."""
        original = originals(self.batch.context, self.known)
        if original is None:
            return self
        is_original = original == torch.arange(len(original), device=original.device)
        return replace(self, given=self.known.where(is_original, -1), originals=original)

    def at_originals(self, column: Tensor) -> Tensor:
        """Copies get the scores of the node that stands for them, which leave their label out."""
        return column if self.originals is None or self.batch.rows is not None else column[self.originals]

    @property
    def adjacency(self) -> Csr:
        return self.batch.graph.cached(both_ways)

    @cached_property
    def degree(self) -> Tensor:
        """[N, 1]: the number of neighbours, or their total weight."""
        return self.batch.graph.cached(degrees)

    @cached_property
    def folds(self) -> Tensor:
        """[N]: a hash of each node's surroundings, so that its fold does not depend on its number.

        The small primes keep every sum exact in float32, as weights would not.
        """
        edges = self.adjacency
        edges = edges if edges.values is None else Csr(edges.offsets, edges.indices, edges.shape[1])
        colour = (edges.offsets.diff()[:, None] - 1.0) % 61
        for _ in range(2):
            colour = (edges @ (colour * colour * colour % 59) + colour) % 61
        return colour[:, 0].long() % FOLDS

    @cached_property
    def probs(self) -> Tensor:
        return (self.batch.context.logits / self.temperature + self.bias).softmax(1)

    @cached_property
    def log_probs(self) -> Tensor:
        """[rows, K], where `probs` is [N, K]."""
        return (self.batch.logits / self.temperature + self.bias).log_softmax(1)

    @cached_property
    def known(self) -> Tensor:
        return self.batch.context.known if self.given is None else self.given

    @cached_property
    def counts(self) -> Tensor:
        """[K]: how many labels of each class are known."""
        return torch.bincount(self.known[self.known >= 0], minlength=self.batch.logits.shape[1]).float()

    @cached_property
    def coverage(self) -> Tensor:
        """[rows, 1]: the share of all nodes whose labels a row may see."""
        known = (self.known >= 0).long()
        return (known.sum() - self.batch.take(known)[:, None]) / len(known)

    @cached_property
    def labels(self) -> Tensor:
        """[N, K]: one-hot where the label is known, and zero elsewhere."""
        classes = self.batch.context.logits.shape[1]
        return (self.known[:, None] == torch.arange(classes, device=self.known.device)).float()

    @cached_property
    def votes(self) -> Tensor:
        """[N, K]: how many neighbours are known to be of each class."""
        return self.around(self.labels)

    @cached_property
    def predicted(self) -> Tensor:
        """[N, K]: how many neighbours the classifier expects to be of each class."""
        return self.around(self.probs)

    def around(self, values: Tensor) -> Tensor:
        """The weighted sum of values, none of them negative, over the neighbours of every node."""
        if self.batch.graph.weights is not None:
            return self.batch.graph.cached(between) @ values
        return (self.adjacency @ values).sub_(values).clamp_(min=0)

    def around_rows(self, values: Tensor) -> Tensor:
        """`around`, for the rows alone."""
        if self.batch.graph.weights is not None:
            return self.batch.select(self.batch.graph.cached(between)) @ values
        return (self.batch.select(self.adjacency) @ values).sub_(self.batch.take(values)).clamp_(min=0)

    def around_and_back(self, values: Tensor) -> Tensor:
        """`around_rows`, where each edge is walked twice."""
        if self.batch.graph.weights is None:
            return self.around_rows(values)
        return self.batch.select(self.batch.graph.cached(there_and_back)) @ values
