"""Views of the node features that use no label, and depend neither on their units nor on the nodes' order."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from calkit import Csr, Graph
from calkit_plugins.sources.known_labels import fixed_draws, spreading

CHUNK = 4096  # rows at a time
COMPONENTS = 64
CENTRES = 384
SHARPNESS = 3.0
_OUTLIER = 5  # standard deviations
_LEAST_IDF = 0.1  # so that a word that every node has still counts
_LIFT = 0.3  # the extra coordinate, relative to the points' usual length
_OWN_SHARE = 0.7  # of a node's own features beside its surroundings'
_KMEANS_SHARPNESS, _KMEANS_OFFSET = 40, 10  # the offset only keeps exp within float32
_JITTER = 0.01  # makes the centres' kernel matrix safely invertible


def balanced(graph: Graph) -> Tensor | Csr:
    """Features with rows about 1 long: tf-idf if they are sparse, and else clipped standard scores."""
    features = graph.features
    assert features is not None
    if isinstance(features, Csr):
        return _tf_idf(features)
    spread, mean = torch.std_mean(features, 0, correction=0)
    scale = torch.where(spread > 1e-6 * mean.abs() + 1e-30, 1 / spread, 0)
    return (features - mean).mul_(scale).clamp_(-_OUTLIER, _OUTLIER).div_(features.shape[1] ** 0.5)


def _tf_idf(features: Csr) -> Csr:
    values = features.entry_values()
    sizes, (nodes, width) = values.abs().sqrt(), features.shape
    uses = torch.bincount(features.indices, minlength=width).clamp(min=1)
    usual = torch.bincount(features.indices, sizes.double(), width) / uses
    scale = (((1 + nodes) / uses).log() + _LEAST_IDF) / usual.clamp(min=1e-20)
    values = sizes.copysign(values) * scale.float()[features.indices]
    lengths = Csr(features.offsets, features.indices, width, values**2) @ values.new_ones(width, 1)
    return Csr(features.offsets, features.indices, width, values, lengths[:, 0].clamp(min=1e-12).rsqrt())


def components(graph: Graph) -> Tensor:
    """[N, COMPONENTS] or narrower: the leading principal components, by subspace iteration."""
    features = graph.cached(balanced)
    width = features.shape[1]
    axes = (
        torch.eye(width) if width <= COMPONENTS else torch.randn(width, COMPONENTS, generator=fixed_draws())
    )
    axes = axes.to(graph.device)
    for _ in range(3 if width > COMPONENTS else 0):
        axes = torch.linalg.qr(features.T @ (features @ axes)).Q
    scores = features @ axes
    return scores - scores.mean(0)


def _on_sphere(points: Tensor) -> Tensor:
    """Directions, with one more coordinate that keeps points near the origin apart from those far out."""
    radius = points.square().sum(1).mean().sqrt().item()
    return normalize(pad(points, (0, 1), value=_LIFT * radius))


@dataclass
class Kernel:
    """Nystrom features for the kernel exp(SHARPNESS (cosine - 1)) between points."""

    points: Tensor
    centres: Tensor
    whitening: Tensor

    @classmethod
    def of(cls, points: Tensor) -> Self:
        # One soft step of k-means, from random directions, moves the centres to where the points are.
        draws = torch.randn(CENTRES, points.shape[1], generator=fixed_draws()).to(points.device)
        start = _KMEANS_SHARPNESS * normalize(draws * (points - points.mean(0)).square_().mean(0).sqrt())
        sums = [(start @ part.T).sub_(_KMEANS_OFFSET).exp_() @ part for part in points.split(CHUNK)]
        centres = normalize(torch.stack(sums).sum(0, dtype=torch.float64), eps=1e-60)
        identity = torch.eye(CENTRES, dtype=torch.float64, device=points.device)
        root = torch.linalg.cholesky(_similarity(centres, centres) + _JITTER * identity)
        return cls(points, centres, torch.linalg.solve_triangular(root.T, identity, upper=True))

    def __call__(self, rows: Tensor) -> Tensor:
        """The features before `whitening`, which is far cheaper to apply to a model than to every row."""
        # Whitening magnifies rounding, which in float32 would set the back ends' results apart.
        return _similarity(self.points[rows].double(), self.centres)


def _similarity(points: Tensor, centres: Tensor) -> Tensor:
    return (points @ centres.T).sub_(1).mul_(SHARPNESS).exp_()


def own_kernel(graph: Graph) -> Kernel:
    return Kernel.of(_on_sphere(graph.cached(components)))


def context_kernel(graph: Graph) -> Kernel:
    """Compares nodes by their own features and by those within two hops."""
    spread, own = graph.cached(spreading), graph.cached(components)
    return Kernel.of(
        normalize(torch.cat([_OWN_SHARE * _on_sphere(own), _on_sphere(spread @ (spread @ own))], 1))
    )
