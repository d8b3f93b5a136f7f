"""What the sources of evidence read: the graph taken as undirected, the known labels and the predictions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from calkit import Batch, Context, Csr, Graph
from calkit.nn import looped_adjacency, originals
from calkit_plugins.sources.blocks import Rowwise

FOLDS = 6
LARGE = 50_000  # nodes; see `KnownLabels.is_large`
_STRIP = 16  # columns in one product: a line of the processor's cache


def fixed_draws() -> torch.Generator:
    """Random numbers that are the same in every call, and leave the global generator alone."""
    return torch.Generator().manual_seed(0)


def reused[Value](
    holder: Graph | Context, key: Hashable, inputs: Sequence[Tensor], compute: Callable[[], Value]
) -> Value:
    """compute(), unless the last call with this holder and key had the same inputs."""
    latest: list[Any] = holder.cached(lambda _: [None], key=(reused, key))
    found = latest[0]
    if found is None or not all(map(torch.equal, found[0], inputs)):
        found = latest[0] = [each.clone() for each in inputs], compute()
    return found[1]


def one_hot(known: Tensor, classes: int) -> Tensor:
    """A row of zeros where the label is unknown."""
    rows = torch.zeros(len(known), classes, device=known.device)
    return rows.scatter_(1, known.clamp(min=0)[:, None], (known >= 0).float()[:, None])


def rescaled(temperature: Tensor | float, bias: Tensor | float, logits: Tensor) -> Tensor:
    return (logits / temperature).add_(bias).log_softmax(1)


def both_ways(graph: Graph) -> Csr:
    """The symmetric adjacency, with a self loop of weight 1 at each node. Use through `graph.cached`."""
    if graph.weights is not None:
        return _weighted_both_ways(graph)
    matrix = looped_adjacency(graph)
    # Freivalds's test spares the transpose: V' A V is exact for these small integers, and symmetric if A is.
    probes = torch.randint(4, (graph.num_nodes, 12), generator=fixed_draws(), dtype=torch.float32)
    probes = probes.to(graph.device)
    form = Rowwise(lambda left, right: left.double().T @ right.double(), probes, hop(matrix, probes)).summed()
    if form.equal(form.T):
        return matrix
    return Graph(graph.edge_index, graph.num_nodes, undirected=True).adjacency


def _weighted_both_ways(graph: Graph) -> Csr:
    matrix, reverse, nodes = graph.adjacency, graph.adjacency.T, graph.num_nodes
    is_symmetric = matrix.indices.equal(reverse.indices) and matrix.entry_values().equal(
        reverse.entry_values()
    )
    if not is_symmetric or _is_loop(matrix).count_nonzero() < nodes:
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


def folds_of(graph: Graph) -> Tensor:
    """[N]: a hash of each node's surroundings, so that its fold does not depend on its number.

    The small primes keep every sum exact in float32, as weights would not.
    """
    edges = graph.cached(both_ways)
    edges = edges if edges.values is None else Csr(edges.offsets, edges.indices, edges.shape[1])
    colour = (edges.offsets.diff()[:, None] - 1.0) % 61
    for _ in range(2):
        colour = (hop(edges, colour * colour * colour % 59) + colour) % 61
    return colour[:, 0].long() % FOLDS


def hop(matrix: Csr, values: Tensor) -> Tensor:
    """matrix @ values. A large matrix goes as a new object, of which the kernel keeps no reordered copy."""
    return (matrix.scaled() if matrix.shape[0] > LARGE else matrix) @ values


def strips_of(table: Tensor) -> tuple[Tensor, ...]:
    """Its columns in groups, so that a product with each needs little room. On a small graph they are one."""
    return table.split(_STRIP if len(table) > LARGE else table.shape[1], dim=1)


@dataclass
class KnownLabels:
    """Evidence is wanted for the rows of `batch`, whose logits z stand for softmax(z / temperature + bias).

    `given` replaces the context's known labels. `originals` has the node that stands for each of its copies.
    `train` only saves time: the folds of a cross-validation share those nodes' labels, and so some sums.
    `thorough` forgoes the short cuts that are taken on a large graph.
    """

    batch: Batch
    temperature: Tensor | float = 1.0
    bias: Tensor | float = 0.0
    given: Tensor | None = None
    originals: Tensor | None = None
    train: Tensor | None = None
    thorough: bool = False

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

    def at_rows(self, table: Rowwise) -> Rowwise:
        """The rows' part of a table with a row for each node."""
        rows = self.batch.rows
        return table if rows is None else Rowwise(table.__getitem__, rows, width=table.width)

    def at_originals(self, column: Rowwise) -> Rowwise:
        """`at_rows`, but copies get the scores of their original, which leave their label out."""
        if self.originals is None or self.batch.rows is not None:
            return self.at_rows(column)
        return Rowwise(column.__getitem__, self.originals, width=column.width)

    def shared[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """compute(), which may read all but the rows. A pass over all nodes keeps nothing, to save memory."""
        if self.batch.rows is None and self.batch.kept is None:
            return compute()
        inputs = self.known, torch.as_tensor(self.temperature), torch.as_tensor(self.bias)
        return reused(self.batch.context, (key, self.is_large), inputs, compute)

    def of_graph[Value](self, key: Hashable, compute: Callable[[], Value], *, wide: bool = False) -> Value:
        """compute(), which reads only the graph. If it is `wide`, a large pass does not keep it."""
        held: list[Value] = self.batch.graph.cached(lambda _: [], key=(key, self.is_large))
        value = held[0] if held else compute()
        if not (wide and self.is_large and self.batch.rows is None):
            held[:] = [value]
        return value

    @property
    def is_large(self) -> bool:
        """Whether landmarks are placed by a sample of the nodes, and regressions run in float32."""
        return len(self.batch.context.logits) > LARGE and not self.thorough

    @property
    def precision(self) -> torch.dtype:
        """Regressions on many similar columns magnify rounding, which would set the back ends apart."""
        return torch.float32 if self.is_large else torch.float64

    @property
    def classes(self) -> int:
        return self.batch.context.logits.shape[1]

    @property
    def adjacency(self) -> Csr:
        return self.batch.graph.cached(both_ways)

    @property
    def degree(self) -> Tensor:
        """[N, 1]: the number of neighbours, or their total weight."""
        return self.batch.graph.cached(degrees)

    @property
    def folds(self) -> Tensor:
        return self.batch.graph.cached(folds_of)

    @cached_property
    def all_log_probs(self) -> Rowwise:
        """[N, K]."""
        return Rowwise(partial(rescaled, self.temperature, self.bias), self.batch.context.logits)

    @cached_property
    def probs(self) -> Rowwise:
        """[N, K]."""
        return Rowwise(torch.exp, self.all_log_probs)

    @cached_property
    def log_probs(self) -> Tensor:
        """[rows, K]."""
        return self.all_log_probs.filled(self.batch.rows)

    @cached_property
    def usual(self) -> Tensor:
        """[K]: the mean of `probs`."""
        return (Rowwise(partial(torch.sum, dim=0), self.probs).summed() / self.probs.shape[0]).float()

    @cached_property
    def known(self) -> Tensor:
        return self.batch.context.known if self.given is None else self.given

    @cached_property
    def labelled(self) -> Tensor:
        """The nodes whose labels are known."""
        return (self.known >= 0).nonzero()[:, 0]

    @cached_property
    def counts(self) -> Tensor:
        """[K]: how many labels of each class are known."""
        return torch.bincount(self.known[self.labelled], minlength=self.classes).float()

    @cached_property
    def coverage(self) -> Tensor:
        """[rows, 1]: the share of all nodes whose labels a row may see."""
        return (len(self.labelled) - (self.batch.take(self.known) >= 0).long()[:, None]) / len(self.known)

    @property
    def labels(self) -> Rowwise:
        """[N, K]: one-hot where the label is known, and zero elsewhere."""
        return Rowwise(partial(one_hot, classes=self.classes), self.known, width=self.classes)

    def votes(self) -> Tensor:
        """[N, K]: how many neighbours are known to be of each class."""
        return self.shared("votes", lambda: self.around(self.labels))

    def around(self, values: Rowwise) -> Tensor:
        """The weighted sum of values, none of them negative, over the neighbours of every node."""
        graph, table = self.batch.graph, values.filled()
        for strip in strips_of(table):
            if graph.weights is None:
                torch.clamp(hop(self.adjacency, strip).sub_(strip), min=0, out=strip)
            else:
                strip.copy_(hop(graph.cached(between), strip))
        return table

    def around_and_back(self, values: Rowwise) -> Tensor:
        """`around`, where each edge is walked twice."""
        if self.batch.graph.weights is None:
            return self.around(values)
        return hop(self.batch.graph.cached(there_and_back), values.filled())
