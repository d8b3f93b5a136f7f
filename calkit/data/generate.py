"""Generated graphs: a degree-corrected block model whose labels are partly unpredictable."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch

from calkit.data.cache import cache_dir
from calkit.data.dataset import Dataset
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.utils.checks import MAX_CLASSES, MAX_EDGES, MAX_NODES, require_within
from calkit.utils.files import atomic_path

MODEL_VERSION = 1  # part of the cache key: raise it when the same arguments give another graph
HOMOPHILY = 0.8  # mean share of a node's drawn edges that stay in its community
CLASS_SEPARATION = 2.0  # length of a class's mean feature vector; each feature has unit noise
CHUNK = 1 << 22


class Arrays(NamedTuple):
    offsets: np.ndarray
    indices: np.ndarray
    features: np.ndarray
    labels: np.ndarray


def generate_dataset(
    nodes: int,
    edges: int,
    features: int,
    classes: int,
    *,
    noise: float = 0.12,
    seed: int = 0,
    name: str = "generated",
    cache: bool = False,
) -> Dataset:
    """An undirected graph with heavy-tailed degrees, communities and shuffled nodes.

    `edges` counts both directions, is rounded down to an even number, and leaves out the self loops.
    `features` may be 0. `noise` is roughly the share of nodes whose label is not their community's.
    With `cache`, the arrays are written to the cache once and then memory-mapped.
    """
    _check_sizes(nodes, edges, features, classes, noise)
    arguments = (nodes, edges, features, classes, noise, seed)
    arrays = _cached(arguments) if cache else _generate(*arguments)
    graph = Graph.from_csr(arrays.offsets, arrays.indices, features=arrays.features if features else None)
    return Dataset(name, graph, torch.tensor(arrays.labels), classes, generated=True)


def _check_sizes(nodes: int, edges: int, features: int, classes: int, noise: float) -> None:
    require_within(nodes, MAX_NODES, "nodes")
    require_within(edges, MAX_EDGES, "edges")
    require_within(classes, MAX_CLASSES, "classes")
    if not 2 <= classes <= nodes:
        raise InputError(f"classes must be from 2 to the number of nodes, {nodes}, but it is {classes}.")
    if not 0 <= edges <= nodes * (nodes - 1) // 2:
        raise InputError(f"edges must be from 0 to {nodes * (nodes - 1) // 2} (half of all), not {edges}.")
    if features < 0 or not 0 <= noise <= 1:
        raise InputError(f"features must be at least 0 and noise from 0 to 1, not {features} and {noise}.")


def _cached(arguments: tuple[int, int, int, int, float, int]) -> Arrays:
    folder = cache_dir("generated") / "-".join(map(str, (MODEL_VERSION, *arguments)))
    paths = [folder / f"{part}.npy" for part in Arrays._fields]
    if not all(path.exists() for path in paths):
        for path, array in zip(paths, _generate(*arguments), strict=True):
            with atomic_path(path) as draft:
                np.save(draft, array)
    return Arrays(*(np.load(path, mmap_mode="c") for path in paths))


def _generate(nodes: int, edges: int, features: int, classes: int, noise: float, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    # A community is about twenty neighbourhoods large, and a class has at least one.
    communities = max(classes, nodes // (20 * max(edges // nodes, 1)))
    community = rng.choice(communities, nodes, p=rng.dirichlet(np.full(communities, 4.0)))
    community[rng.choice(nodes, communities, replace=False)] = np.arange(communities)
    weight = rng.lognormal(0.0, 1.0, nodes)
    labels = _labels(rng, community, weight, classes, noise)
    offsets, indices = _symmetric_csr(_distinct_pairs(rng, community, weight, edges // 2), nodes)
    return Arrays(offsets, indices, _features(rng, labels, features, classes), labels)


def _labels(
    rng: np.random.Generator, community: np.ndarray, weight: np.ndarray, classes: int, noise: float
) -> np.ndarray:
    """Strays are likelier in some communities and at low degree, which a graph calibrator can learn."""
    proneness = rng.gamma(2.0, size=community.max() + 1)[community] / np.sqrt(weight)
    stray = rng.random(len(community)) < noise * proneness / proneness.mean()
    return (community + stray * rng.integers(1, min(classes, 4), len(community))) % classes


def _features(rng: np.random.Generator, labels: np.ndarray, width: int, classes: int) -> np.ndarray:
    means = rng.normal(0.0, CLASS_SEPARATION / max(width, 1) ** 0.5, (classes, width)).astype(np.float32)
    features = rng.standard_normal((len(labels), width), dtype=np.float32)
    for label, mean in enumerate(means):
        features[labels == label] += mean
    return features


class _EdgeSampler:
    """Draws both ends in proportion to node weight, the second mostly from the first's community."""

    def __init__(self, rng: np.random.Generator, community: np.ndarray, weight: np.ndarray) -> None:
        order = np.argsort(community, kind="stable")
        # Each node holds tickets by weight; a community's tickets are adjacent.
        self.tickets = np.repeat(order, np.ceil(4 * weight[order]).astype(np.int64)).astype(np.int32)
        counts = np.bincount(community[self.tickets])
        self.first, self.count = (counts.cumsum() - counts)[community], counts[community]
        self.loyalty = rng.beta(4 * HOMOPHILY, 4 * (1 - HOMOPHILY), len(community))
        self.rng = rng

    def draw(self, size: int) -> np.ndarray:
        """Up to `size` edges, each coded as low end * nodes + high end."""
        source = self.tickets[self.rng.integers(len(self.tickets), size=size)].astype(np.int64)
        stays, place = self.rng.random(size) < self.loyalty[source], self.rng.random(size)
        ticket = np.where(stays, self.first[source] + place * self.count[source], place * len(self.tickets))
        target = self.tickets.take(ticket.astype(np.int64), mode="clip")
        codes = np.minimum(source, target) * len(self.loyalty) + np.maximum(source, target)
        return codes[source != target]


def _distinct_pairs(
    rng: np.random.Generator, community: np.ndarray, weight: np.ndarray, pairs: int
) -> np.ndarray:
    """Exactly `pairs` sorted edge codes. Repeats are dropped and drawn again."""
    sampler = _EdgeSampler(rng, community, weight)
    codes = np.empty(0, dtype=np.int64)
    while len(codes) < pairs:
        # Drawing spares keeps the number of rounds, each of which sorts everything, small.
        wanted = pairs - len(codes) + pairs // 20 + 16
        drawn = (sampler.draw(min(CHUNK, wanted - done)) for done in range(0, wanted, CHUNK))
        codes = np.concatenate([codes, *drawn])
        codes.sort()
        codes = codes[np.r_[True, codes[1:] != codes[:-1]][: len(codes)]]
    return np.delete(codes, rng.choice(len(codes), len(codes) - pairs, replace=False))


def _symmetric_csr(codes: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Both directions of each edge and a self loop per node, so that `Graph` has nothing to add."""
    index = np.int32 if 2 * len(codes) + nodes < 2**31 else np.int64
    offsets = np.searchsorted(codes, np.arange(nodes + 1) * nodes).astype(index)
    columns = np.remainder(codes, nodes, out=codes).astype(index)
    upper = scipy.sparse.csr_array(
        (np.ones(len(columns), dtype=bool), columns, offsets), shape=(nodes, nodes)
    )
    del codes, columns
    lower = upper.T.tocsr() + scipy.sparse.eye_array(nodes, dtype=bool, format="csr")
    whole = upper + lower
    return whole.indptr.astype(np.int64), whole.indices
