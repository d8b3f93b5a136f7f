"""Views of the node features that use no label, and depend neither on their units nor on the nodes' order."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from calkit import Csr, Graph, ops
from calkit_plugins.sources.blocks import Rowwise, Table, product, sparse_rows
from calkit_plugins.sources.known_labels import fixed_draws

COMPONENTS = 64
CENTRES = 384
SHARPNESS = 3.0
SAMPLE = 25_000  # about so many nodes place the components and the centres of a large graph
_OUTLIER = 5  # standard deviations
_LEAST_IDF = 0.1  # so that a word that every node has still counts
_ITERATIONS = 3  # of the search for components
_LIFT = 0.3  # the extra coordinate, relative to the points' usual length
_OWN_SHARE = 0.7  # of a node's own features beside its surroundings'
_KMEANS_SHARPNESS, _KMEANS_OFFSET = 40, 15  # the offset only keeps exp within float32
_JITTER = 0.01  # makes the centres' kernel matrix safely invertible
_LOG2_E = math.log2(math.e)  # torch's exp2 takes half the time of its exp


class Standardising(NamedTuple):
    """For dense features: clipped standard scores, in rows about 1 long."""

    mean: Tensor
    scale: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        scores = (features - self.mean).mul_(self.scale)
        return scores.clamp_(-_OUTLIER, _OUTLIER).div_(len(self.mean) ** 0.5)


def standardising(graph: Graph) -> Standardising:
    features, nodes = graph.features, graph.num_nodes
    assert isinstance(features, Tensor)
    mean = Rowwise(lambda rows: rows.double().sum(0), features).summed() / nodes
    spread = (Rowwise(lambda rows: (rows - mean).square_().sum(0), features).summed() / nodes).sqrt()
    scale = torch.where(spread > 1e-6 * mean.abs() + 1e-30, 1 / spread, 0)
    return Standardising(mean.float(), scale.float())


def word_weights(graph: Graph) -> Tensor:
    """[F], for sparse features: the inverse document frequency, in the units of each feature."""
    features = graph.features
    assert isinstance(features, Csr)
    uses = torch.bincount(features.indices, minlength=features.shape[1]).clamp(min=1)
    sizes = features.entry_values().abs().sqrt().double()
    usual = torch.bincount(features.indices, sizes, features.shape[1]) / uses
    return ((((1 + graph.num_nodes) / uses).log() + _LEAST_IDF) / usual.clamp(min=1e-20)).float()


def tf_idf(features: Csr, weights: Tensor) -> Tensor:
    """Its entries, weighted and scaled to rows of length 1."""
    offsets, values = features.offsets, features.entry_values()
    values = values.abs().sqrt_().copysign_(values).mul_(weights.index_select(0, features.indices))
    squares = torch.segment_reduce(values.square(), "sum", offsets=offsets, unsafe=True)
    return values.mul_(squares.clamp_(min=1e-12).rsqrt_().repeat_interleave(offsets.diff()))


def balanced(graph: Graph) -> Rowwise | Csr:
    """Features with rows about 1 long: tf-idf if they are sparse, and else clipped standard scores."""
    features = graph.features
    assert features is not None
    if not isinstance(features, Csr):
        return Rowwise(graph.cached(standardising), features)
    values = tf_idf(features, graph.cached(word_weights))
    return Csr(features.offsets, features.indices, features.shape[1], values)


def sample_of(graph: Graph) -> Tensor:
    """Nodes at even steps in the order of a checksum of their features, which renumbering does not change."""
    assert graph.features is not None
    order = Rowwise(_checksums, graph.features).filled().argsort(stable=True)
    return order[:: max(graph.num_nodes // SAMPLE, 1)].sort().values


def _checksums(rows: Tensor | Csr) -> Tensor:
    if isinstance(rows, Tensor):
        return rows.view(torch.int32).sum(1)
    terms = rows.indices.long().square() + rows.entry_values().view(torch.int32)
    return pad(terms.cumsum(0), (1, 0))[rows.offsets].diff()


class Components(NamedTuple):
    """The leading principal components of balanced features: COMPONENTS of them, or fewer."""

    axes: Tensor
    mean: Tensor

    def __call__(self, features: Tensor | Csr) -> Tensor:
        return ops.linear(features, self.axes).sub_(self.mean)


def components_of(features: Rowwise | Csr, width: int, sample: Tensor | None) -> Components:
    """By subspace iteration."""
    is_wide, count = width > COMPONENTS, features.shape[0] if sample is None else len(sample)
    axes = torch.randn(width, COMPONENTS, generator=fixed_draws()) if is_wide else torch.eye(width)
    axes = axes.to(features.device)
    for _ in range(_ITERATIONS if is_wide else 0):
        axes = torch.linalg.qr(_through(features, axes, sample)).Q
    total = Rowwise(lambda rows: (rows @ axes).sum(0), features, width=COMPONENTS).summed(sample)
    return Components(axes.contiguous(), (total / count).float())


def _through(features: Rowwise | Csr, axes: Tensor, sample: Tensor | None) -> Tensor:
    """X' X axes. A sparse X goes whole, since each block would give a table as large as `axes`."""
    if isinstance(features, Csr):
        rows = features if sample is None else sparse_rows(features, sample)
        return rows.T @ (rows @ axes)
    return Rowwise(lambda rows: rows.T @ (rows @ axes), features).summed(sample).float()


def lift_of(points: Table, sample: Tensor | None) -> Tensor:
    """One more coordinate, which keeps points near the origin apart from those far out."""
    squares = Rowwise(lambda rows: rows.square().sum(), points).summed(sample)
    return _LIFT * (squares / (points.shape[0] if sample is None else len(sample))).sqrt().float()


def on_sphere(lift: Tensor, points: Tensor) -> Tensor:
    lifted = torch.cat([points, lift.expand(len(points), 1)], dim=1)
    return lifted.div_(torch.linalg.vector_norm(lifted, dim=1, keepdim=True).clamp_(min=1e-12))


def beside(own: Tensor, surroundings: Tensor) -> Tensor:
    """Two points on spheres as one."""
    return torch.cat([_OWN_SHARE * own, surroundings], dim=1).div_(math.hypot(_OWN_SHARE, 1))


class Kernel(NamedTuple):
    """Nystrom's approximation of the kernel exp(SHARPNESS (cosine - 1)) between points on a sphere.

    A point's regressors are proportional to its similarities with the centres, and the last one is 1. The
    squared norm of a function with the weights w on them is w' penalty w.
    """

    exponents: Tensor  # [dimensions, CENTRES + 1]
    penalty: Tensor


def regressors(exponents: Tensor, points: Tensor) -> Tensor:
    return product(points.to(exponents.dtype), exponents).exp2_()


def kernel_of(points: Rowwise, sample: Tensor | None) -> Kernel:
    centres = _centres(points, sample)
    identity = torch.eye(CENTRES, dtype=centres.dtype, device=centres.device)
    similarities = (SHARPNESS * (centres @ centres.T - 1)).exp() + _JITTER * identity
    penalty = torch.block_diag(math.exp(2 * SHARPNESS) * similarities, identity[0, 0])
    return Kernel(pad(SHARPNESS * _LOG2_E * centres.T, (0, 1)).contiguous(), penalty)


def _centres(points: Rowwise, sample: Tensor | None) -> Tensor:
    """One soft step of k-means, from random directions, moves the centres to where the points are."""
    count = points.shape[0] if sample is None else len(sample)
    mean, square = Rowwise(_moments, points).summed(sample) / count
    draws = torch.randn(CENTRES, len(mean), generator=fixed_draws()).to(points.device)
    start = _KMEANS_SHARPNESS * _LOG2_E * normalize(draws * (square - mean**2).clamp(min=0).sqrt().float())
    return normalize(Rowwise(partial(_pulls, start), points, width=CENTRES).summed(sample), eps=1e-60)


def _moments(points: Tensor) -> Tensor:
    exact = points.double()
    return torch.stack([exact.sum(0), exact.square_().sum(0)])


def _pulls(start: Tensor, points: Tensor) -> Tensor:
    return ops.linear((start @ points.T).sub_(_KMEANS_OFFSET).exp2_(), points)
