"""Evidence from the labels of nodes with similar features. Each model leaves a row's own label out."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from calkit import Csr, Graph
from calkit_plugins.sources.embedding import CHUNK, balanced, context_kernel, own_kernel
from calkit_plugins.sources.known_labels import KnownLabels, reused

COMMON_FEATURES = 512
_LINEAR_RIDGE, _KERNEL_RIDGE = 1.0, 0.3  # for rows of about unit length
_RELATIVE_RIDGE = 1e-6  # keeps the solve stable however many rows there are
_ALMOST_ALL = 0.999  # the most that one row may make up of a model, so that leaving it out stays finite
_SHARPNESS, _FLOOR = 20, 0.02  # a regression's output becomes a share: smoothly positive, and at least this
_LEAST_LOG_PROB = -12  # naive Bayes is far too sure of itself


@dataclass(frozen=True)
class Basis:
    """A node's regressors are `rows(nodes) @ transform`, and a constant."""

    name: Hashable
    rows: Callable[[Tensor], Tensor]
    transform: Tensor | None = None

    def design(self, nodes: Tensor) -> Tensor:
        return pad(self.rows(nodes), (0, 1), value=1.0).double()


def ridge(data: KnownLabels, basis: Basis, penalty: float) -> Tensor:
    """Log-probabilities from a ridge regression of the known one-hot labels.

    Without a row's own label y, its prediction f would have been (f - h y) / (1 - h), for its leverage h.
    """
    known, parts = data.known >= 0, []
    if not known.any():
        return torch.zeros_like(data.batch.logits)
    weights, root = reused(data.batch.context, basis.name, data.known, lambda: _solved(data, basis, penalty))
    for nodes in data.batch.take(torch.arange(len(known), device=known.device)).split(CHUNK):
        design, is_known = basis.design(nodes), known[nodes]
        fit = design @ weights
        leverage = (design[is_known] @ root).square_().sum(1, keepdim=True).clamp(max=_ALMOST_ALL)
        fit[is_known] = (fit[is_known] - leverage * data.labels[nodes[is_known]]) / (1 - leverage)
        parts.append(fit.float())
    return softplus(torch.cat(parts), beta=_SHARPNESS).add_(_FLOOR).log_()


def _solved(data: KnownLabels, basis: Basis, penalty: float) -> tuple[Tensor, Tensor]:
    """The weights, and a matrix R that makes a row's leverage |row @ R|^2."""
    known = data.known
    if data.train is None:
        sums = _sums(data, basis, known)
    else:
        shared = torch.full_like(known, -1).index_copy_(0, data.train, known[data.train])
        sums = reused(
            data.batch.graph, (basis.name, data.labels.shape), shared, lambda: _sums(data, basis, shared)
        )
        sums = sums + _sums(data, basis, known.index_fill(0, data.train, -1))
    gram, moments = sums.tensor_split([len(sums)], dim=1)
    transform = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    if basis.transform is not None:
        transform[:-1, :-1] = basis.transform
        gram = transform.T @ gram @ transform
    gram.diagonal().add_(penalty + _RELATIVE_RIDGE * gram.diagonal())
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(gram).T, transform, upper=True, left=False)
    return root @ (root.T @ moments), root


def _sums(data: KnownLabels, basis: Basis, known: Tensor) -> Tensor:
    """X' [X, Y] over the nodes that have a label in `known`."""
    chunks = ((nodes, basis.design(nodes)) for nodes in (known >= 0).nonzero()[:, 0].split(CHUNK))
    return reduce(add, (x.T @ torch.cat([x, data.labels[nodes].double()], dim=1) for nodes, x in chunks))


def _commonest(graph: Graph) -> Tensor | Csr:
    features = graph.cached(balanced)
    if not isinstance(features, Csr):
        return features[:, :COMMON_FEATURES]
    uses = torch.bincount(features.indices, minlength=features.shape[1])
    return features.select(columns=uses.argsort(descending=True, stable=True)[:COMMON_FEATURES])


def linear(data: KnownLabels) -> Iterator[Tensor]:
    """A linear model of the commonest features."""
    table = data.batch.graph.cached(_commonest)
    basis = Basis(
        linear, lambda nodes: table.select(nodes).to_dense() if isinstance(table, Csr) else table[nodes]
    )
    yield ridge(data, basis, _LINEAR_RIDGE)


def lookalikes(data: KnownLabels) -> Iterator[Tensor]:
    """Kernel regressions: on a node's own features, and on those together with its surroundings'."""
    for kernel in (own_kernel, context_kernel):
        features = data.batch.graph.cached(kernel)
        yield ridge(data, Basis(kernel, features, features.whitening), _KERNEL_RIDGE)


def _word_counts(graph: Graph) -> Csr:
    features = graph.cached(balanced)
    assert isinstance(features, Csr)
    return Csr(features.offsets, features.indices, features.shape[1], features.entry_values().abs())


def words(data: KnownLabels) -> Iterator[Tensor]:
    """Multinomial naive Bayes, which can use rare features too. It says nothing about dense ones."""
    features, batch = data.batch.graph.cached(balanced), data.batch
    if not isinstance(features, Csr):
        yield torch.zeros_like(batch.logits)
        return
    counts = batch.graph.cached(_word_counts)
    smoothing = 0.5 * counts.entry_values().mean().nan_to_num(1.0)  # half a word
    usage = counts.T @ data.labels + smoothing
    rows, own = batch.select(counts), batch.take(data.labels)
    ones = usage.new_ones(len(usage), 1)
    # A known row has added its words, and their total length, to its own class. Take them out again.
    length, with_own = rows @ ones, usage[rows.indices, batch.take(data.known)[rows.rows_of_entries()]]
    change = rows.values * ((with_own - rows.values).clamp(min=smoothing) / with_own).log()
    change = Csr(rows.offsets, rows.indices, len(usage), change) @ ones
    logs = (usage / usage.sum(0)).log_()
    # What all classes share cancels in the softmax, and would only add rounding to a long sum.
    logs -= logs.mean(1, keepdim=True)
    score = rows @ logs + own * (change - length * (-length / usage.sum(0)).clamp(min=-_ALMOST_ALL).log1p())
    yield score.log_softmax(1).clamp_(min=_LEAST_LOG_PROB)
