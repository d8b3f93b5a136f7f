"""Ridge regression of the known one-hot labels, in which each row leaves its own label out."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from calkit_plugins.sources.blocks import Rowwise, product
from calkit_plugins.sources.known_labels import KnownLabels, one_hot, reused

_ROUNDING = 4  # times the regressors' epsilon: the relative ridge that covers the rounding of their sums
ALMOST_ALL = 0.999  # the most that one row may make up of a model, so that leaving it out stays finite
_SHARPNESS, _FLOOR = 20, 0.02  # a regression's output becomes a share: smoothly positive, and at least this
_STRIP = 128  # columns at a time, in products of which only a triangle counts


@dataclass(frozen=True)
class Basis:
    """Each node's regressors, of which the last is 1, and the matrix of the penalty on their weights."""

    name: Hashable
    regressors: Rowwise
    penalty: Tensor


class Regression(NamedTuple):
    weights: Tensor
    root: Tensor  # upper triangular; a row's leverage is |row @ root|^2


def log_shares(fit: Tensor) -> Tensor:
    return softplus(fit.float(), beta=_SHARPNESS).add_(_FLOOR).log_()


def left_out(basis: Basis, model: Regression, known: Tensor) -> Rowwise:
    """[N, K] log-probabilities."""
    return Rowwise(partial(_left_out, model), basis.regressors, known, width=model.weights.shape[1])


def _left_out(model: Regression, regressors: Tensor, known: Tensor) -> Tensor:
    """Without a row's own label y, its prediction f would be (f - h y) / (1 - h), for its leverage h."""
    fit, rows = product(regressors, model.weights), (known >= 0).nonzero()[:, 0]
    own = regressors if len(rows) == len(known) else regressors.index_select(0, rows)
    parts = (product(own[:, :end], model.root[:end, start:end]) for start, end in _strips(own.shape[1]))
    leverage = torch.stack([torch.linalg.vector_norm(part, dim=1, keepdim=True) for part in parts])
    leverage = leverage.square_().sum(0).clamp_(max=ALMOST_ALL)
    fit[rows] = (fit[rows] - leverage * one_hot(known[rows], fit.shape[1])) / (1 - leverage)
    return log_shares(fit)


def _strips(width: int) -> list[tuple[int, int]]:
    return list(pairwise([*range(0, max(width - _STRIP // 2, 1), _STRIP), width]))


def regression(data: KnownLabels, basis: Basis) -> Regression:
    known, dtype = data.known, data.precision
    if data.train is None:
        sums = _sums(data, basis, known)
    else:
        shared = torch.full_like(known, -1).index_copy_(0, data.train, known[data.train])
        sums = reused(
            data.batch.graph, (basis.name, data.classes, dtype), [shared], lambda: _sums(data, basis, shared)
        )
        sums = sums + _sums(data, basis, known.index_fill(0, data.train, -1))
    gram, moments = sums.tensor_split([len(sums)], dim=1)
    gram.diagonal().mul_(1 + _ROUNDING * torch.finfo(dtype).eps)
    upper = torch.linalg.cholesky(gram + basis.penalty, upper=True)
    identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    root = torch.linalg.solve_triangular(upper, identity, upper=True)
    return Regression((root @ (root.T @ moments)).to(dtype), root.to(dtype).contiguous())


def _sums(data: KnownLabels, basis: Basis, known: Tensor) -> Tensor:
    """X' [X, Y] over the nodes that have a label in `known`. Only the upper triangle of X' X is whole."""
    products = Rowwise(partial(_products, data.classes), basis.regressors, known)
    return products.summed((known >= 0).nonzero()[:, 0])


def _products(classes: int, regressors: Tensor, known: Tensor) -> Tensor:
    width = regressors.shape[1]
    sums = regressors.new_zeros(width, width + classes)
    for start, end in _strips(width):
        sums[:end, start:end] = regressors[:, :end].T @ regressors[:, start:end]
    sums[:, width:] = product(one_hot(known, classes).T.to(sums.dtype).contiguous(), regressors).T
    return sums
