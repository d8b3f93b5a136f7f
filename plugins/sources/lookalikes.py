"""Evidence from the labels of nodes with similar features. Each model leaves a row's own label out."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from calkit import Csr, Graph
from calkit_plugins.sources.embedding import CHUNK, balanced, context_kernel, own_kernel
from calkit_plugins.sources.known_labels import KnownLabels

COMMON_FEATURES = 512


def ridge(scene: KnownLabels, basis: Callable[[Tensor], Tensor], penalty: float) -> Tensor:
    """Log-probabilities from a ridge regression of the known one-hot labels on `basis(nodes)` and a constant.

    Without a row's own label y, its prediction f would have been (f - h y) / (1 - h), for its leverage h.
    """
    known, labels = scene.known >= 0, scene.labels
    if not known.any():
        return torch.zeros_like(scene.batch.logits)
    gram = moments = labels.new_zeros((), dtype=torch.float64)
    for nodes in known.nonzero()[:, 0].split(CHUNK):
        design = pad(basis(nodes), (0, 1), value=1.0).double()
        gram, moments = gram + design.T @ design, moments + design.T @ labels[nodes].double()
    gram.diagonal().add_(penalty + 1e-6 * gram.diagonal())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights, parts = inverse @ moments, []
    for nodes in scene.batch.take(torch.arange(len(known), device=known.device)).split(CHUNK):
        design, taught = pad(basis(nodes), (0, 1), value=1.0).double(), known[nodes]
        fit = design @ weights
        leverage = ((design[taught] @ inverse) * design[taught]).sum(1, keepdim=True).clamp(max=0.999)
        fit[taught] = (fit[taught] - leverage * labels[nodes[taught]]) / (1 - leverage)
        parts.append(fit.float())
    return softplus(torch.cat(parts), beta=20).add_(0.02).log_()


def _commonest(graph: Graph) -> Tensor | Csr:
    features = graph.cached(balanced)
    if not isinstance(features, Csr):
        return features[:, :COMMON_FEATURES]
    uses = torch.bincount(features.indices, minlength=features.shape[1])
    return features.select(columns=uses.argsort(descending=True, stable=True)[:COMMON_FEATURES])


def linear(scene: KnownLabels) -> Iterator[Tensor]:
    """A linear model of the commonest features."""
    table = scene.batch.graph.cached(_commonest)
    yield ridge(
        scene, lambda nodes: table.select(nodes).to_dense() if isinstance(table, Csr) else table[nodes], 1.0
    )


def lookalikes(scene: KnownLabels) -> Iterator[Tensor]:
    """Kernel regressions: on a node's own features, and on those together with its surroundings'."""
    for kernel in (own_kernel, context_kernel):
        yield ridge(scene, scene.batch.graph.cached(kernel), 0.3)


def words(scene: KnownLabels) -> Iterator[Tensor]:
    """Multinomial naive Bayes, which can use rare features too. It says nothing about dense ones."""
    features, batch = scene.batch.graph.cached(balanced), scene.batch
    if not isinstance(features, Csr):
        yield torch.zeros_like(batch.logits)
        return
    sizes = features.entry_values().abs()
    counts = Csr(features.offsets, features.indices, features.shape[1], sizes)
    smoothing = 0.5 * sizes.mean().nan_to_num(1.0)
    usage = counts.T @ scene.labels + smoothing
    rows, own = batch.select(counts), batch.take(scene.labels)
    ones = usage.new_ones(len(usage), 1)
    # A known row has added its words, and their total length, to its own class. Take them out again.
    length, with_own = rows @ ones, usage[rows.indices, batch.take(scene.known)[rows.rows_of_entries()]]
    change = rows.values * ((with_own - rows.values).clamp(min=smoothing) / with_own).log()
    change = Csr(rows.offsets, rows.indices, len(usage), change) @ ones
    logs = (usage / usage.sum(0)).log_()
    # What all classes share cancels in the softmax, and would only add rounding to a long sum.
    logs -= logs.mean(1, keepdim=True)
    score = rows @ logs + own * (change - length * (-length / usage.sum(0)).clamp(min=-0.999).log1p())
    yield score.log_softmax(1).clamp_(min=-12)
