"""Evidence from the labels of nodes with similar features. Each model leaves a row's own label out.

After each source comes its form for new nodes.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from calkit import Csr, Graph
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.embedding import CENTRES, balanced, kernel_of, regressors
from calkit_plugins.sources.known_labels import KnownLabels, one_hot
from calkit_plugins.sources.newcomers import Newcomers
from calkit_plugins.sources.points import keep_balancing, new_points, points_of, sample
from calkit_plugins.sources.ridge import ALMOST_ALL, Basis, left_out, log_shares, regression

COMMON_FEATURES = 512
_LINEAR_RIDGE, _KERNEL_RIDGE = 1.0, 0.3  # for rows of about unit length
_LEAST_LOG_PROB = -12  # naive Bayes is far too sure of itself


def _commonest(graph: Graph) -> tuple[Tensor, Rowwise]:
    """Which features those are, and their columns of the balanced features."""
    features = graph.cached(balanced)
    if not isinstance(features, Csr):
        columns = torch.arange(min(graph.num_features, COMMON_FEATURES), device=graph.device)
        return columns, Rowwise(lambda rows: rows[:, :COMMON_FEATURES], features)
    uses = torch.bincount(features.indices, minlength=features.shape[1])
    columns = uses.argsort(descending=True, stable=True)[:COMMON_FEATURES]
    return columns, Rowwise(Csr.to_dense, features.select(columns=columns), width=len(columns))


def linear(data: KnownLabels) -> Iterator[Rowwise]:
    """A linear model of the commonest features."""
    graph, dtype = data.batch.graph, data.precision
    columns, table = graph.cached(_commonest)
    penalty = _LINEAR_RIDGE * torch.eye(len(columns) + 1, device=graph.device)
    basis = Basis(linear, Rowwise(lambda rows: pad(rows, (0, 1), value=1.0).to(dtype), table), penalty)
    model = regression(data, basis)
    if data.batch.kept is not None:
        keep_balancing(data)
        weights = model.weights.float()
        slopes = weights.new_zeros(graph.num_features, data.classes).index_copy_(0, columns, weights[:-1])
        data.batch.keep(slopes=slopes, intercept=weights[-1])
    yield left_out(basis, model, data.known)


def new_linear(data: Newcomers) -> Iterator[Tensor]:
    yield log_shares(
        data.features_times(data.new.kept["slopes"], data.balanced).add_(data.new.kept["intercept"])
    )


def lookalikes(data: KnownLabels) -> Iterator[Rowwise]:
    """Kernel regressions: on a node's own features, and on those together with its surroundings'."""
    for name, points in points_of(data).items():
        kernel = data.of_graph((kernel_of, name), partial(kernel_of, points, sample(data)))
        exponents = kernel.exponents.to(data.precision)
        table = Rowwise(partial(regressors, exponents), points, width=CENTRES)
        basis = Basis(name, table, _KERNEL_RIDGE * kernel.penalty)
        model = regression(data, basis)
        data.batch.keep(**{f"{name}_exponents": exponents, f"{name}_weights": model.weights})
        yield left_out(basis, model, data.known)


def new_lookalikes(data: Newcomers) -> Iterator[Tensor]:
    kept = data.new.kept
    for name, points in new_points(data).items():
        yield log_shares(regressors(kept[f"{name}_exponents"], points) @ kept[f"{name}_weights"])


def _word_counts(graph: Graph) -> Csr:
    features = graph.cached(balanced)
    assert isinstance(features, Csr)
    return Csr(features.offsets, features.indices, features.shape[1], features.entry_values().abs())


def words(data: KnownLabels) -> Iterator[Rowwise]:
    """Multinomial naive Bayes, which can use rare features too. It says nothing about dense ones."""
    if not isinstance(data.batch.graph.features, Csr):
        yield Rowwise(torch.zeros_like, data.batch.context.logits)
        return
    counts = data.batch.graph.cached(_word_counts)
    smoothing = 0.5 * counts.entry_values().mean().nan_to_num(1.0)  # half a word
    usage = counts.select(data.labelled).T @ data.labels[data.labelled] + smoothing
    totals = usage.sum(0)
    logs = (usage / totals).log_()
    # What all classes share cancels in the softmax, and would only add rounding to a long sum.
    logs -= logs.mean(1, keepdim=True)
    keep_balancing(data)
    data.batch.keep(word_logs=logs)
    scores = partial(_without_own_words, usage, totals, smoothing, logs)
    yield Rowwise(scores, counts, data.known, width=data.classes)


def new_words(data: Newcomers) -> Iterator[Tensor]:
    if isinstance(data.new.features, Csr):
        yield _softened(data.features_times(data.new.kept["word_logs"], data.balanced.abs()))
    else:
        yield torch.zeros_like(data.log_probs)


def _without_own_words(
    usage: Tensor, totals: Tensor, smoothing: Tensor, logs: Tensor, rows: Csr, known: Tensor
) -> Tensor:
    """A known row has added its words, and their total length, to its own class. This takes them out."""
    values, with_own = rows.entry_values(), usage[rows.indices, known[rows.rows_of_entries()]]
    change = values * ((with_own - values).clamp(min=smoothing) / with_own).log()
    length, change = (
        torch.segment_reduce(each, "sum", offsets=rows.offsets)[:, None] for each in (values, change)
    )
    change = change - length * (-length / totals).clamp(min=-ALMOST_ALL).log1p()
    return _softened(rows @ logs + one_hot(known, len(totals)) * change)


def _softened(scores: Tensor) -> Tensor:
    return scores.log_softmax(1).clamp_(min=_LEAST_LOG_PROB)
