"""What the neighbourhood of a pair of nodes says about it. The pair's own edge never counts."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from calkit import Csr, Graph
from calkit.ops import pair_paths, pair_products
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.embedding import balanced, components_of

STRUCTURE, SIMILARITY = 8, 2  # numbers of columns
_FAINT = 0.01  # a sum over paths below it counts as next to none
_POWERS = (2, 1, 2, 1)  # of the weights, in each result of pair_paths


def structure(edges: Csr, ends: Tensor, factor: float = 1.0) -> Tensor:
    """[STRUCTURE, pairs], as if every weight were `factor` times as large.

    The first path says more than each further one, so most enter as logarithms.
    """
    found = zip(pair_paths(edges, ends), _POWERS, strict=True)
    common, resource, three_steps, degrees = (sums * factor**power for sums, power in found)
    low, high = degrees.aminmax(dim=0)
    counts = [common, resource / _FAINT, three_steps / _FAINT, low, high]
    paths = (resource + three_steps) / _FAINT
    return torch.stack([*map(torch.log1p, counts), common.clamp(max=1), low.clamp(max=1), paths.log1p()])


def similarity(graph: Graph, ends: Tensor) -> Tensor:
    """[SIMILARITY, pairs]: the cosines of the features, and of their leading principal components."""
    # In a typed graph, only the first type's features are compared.
    comparable, ends = (ends < graph.num_nodes).all(0), ends.clamp(max=graph.num_nodes - 1)
    return (
        torch.stack([pair_products(graph.cached(view), ends) for view in (_directions, _topics)]) * comparable
    )


def _directions(graph: Graph) -> Tensor | Csr:
    features = graph.cached(balanced)
    return features if isinstance(features, Csr) else Rowwise(normalize, features).filled()


def _topics(graph: Graph) -> Tensor:
    features = graph.cached(balanced)
    return normalize(Rowwise(components_of(features, graph.num_features, None), features).filled())
