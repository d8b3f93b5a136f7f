"""A graph that is checked once and keeps what is derived from it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor

from calkit.errors import InputError
from calkit.graph import convert
from calkit.graph.edges import adjacency_of, as_edge_index, is_canonical
from calkit.graph.features import Watch, as_features
from calkit.ops.csr import Csr
from calkit.utils.caching import Caching
from calkit.utils.checks import as_integers


class Graph(Caching):
    """Edges [2, E], from source to target, and node features: dense, sparse or None.

    Repeated edges are merged. Every node gets exactly one self loop; with `self_loops=False`, loops stay as
    given. `undirected=True` adds the reverse of each edge. Dense float32 features are not copied, and must
    not change afterwards.
    """

    adjacency: Csr  # row i lists the sources of the edges into i
    features: Tensor | Csr | None

    def __init__(
        self,
        edge_index: Any,
        num_nodes: int | None = None,
        features: Any = None,
        *,
        undirected: bool = False,
        self_loops: bool = True,
    ) -> None:
        given, features = features, as_features(features)
        if num_nodes is None and features is not None:
            num_nodes = features.shape[0]
        edges, nodes = as_edge_index(edge_index, num_nodes)
        _require_row_per_node(features, nodes)
        self.adjacency = adjacency_of(edges, nodes, bool(undirected), bool(self_loops))
        self.features = None if features is None else features.to(self.device)
        self._watch(given)

    @classmethod
    def _of(cls, adjacency: Csr, features: Tensor | Csr | None) -> "Graph":
        _require_row_per_node(features, adjacency.shape[0])
        graph = object.__new__(cls)
        graph.adjacency, graph.features = (
            adjacency,
            None if features is None else features.to(adjacency.device),
        )
        return graph

    @classmethod
    def from_csr(
        cls, offsets: Any, indices: Any, features: Any = None, *, self_loops: bool = True
    ) -> "Graph":
        """`indices[offsets[i]:offsets[i + 1]]` are the sources of the edges into node i.

        int32 indices, memory-mapped ones too, are used in place if each row is sorted and has its self loop.
        """
        offsets = as_integers(offsets, "offsets")
        adjacency = Csr(offsets, indices, max(offsets.numel() - 1, 0))
        if adjacency.shape[0] and is_canonical(adjacency, self_loops):
            return cls._of(adjacency, as_features(features))._watch(features)
        edges = torch.stack([adjacency.indices, adjacency.rows_of_entries().int()])
        return cls(edges, adjacency.shape[0], features, self_loops=self_loops)

    @classmethod
    def from_pyg(cls, data: Any, **options: bool) -> "Graph":
        """From the `edge_index` (or `adj_t`), `x` and `num_nodes` of a PyG `Data` or `Batch`."""
        return cls(*convert.from_pyg(data), **options)

    @classmethod
    def from_dgl(cls, graph: Any, features: Any = None, **options: bool) -> "Graph":
        """`features` is an array or a key of `ndata`; by default "feat", if the graph has it."""
        return cls(*convert.from_dgl(graph, features), **options)

    @classmethod
    def from_scipy(cls, matrix: Any, features: Any = None, **options: bool) -> "Graph":
        """A nonzero `matrix[j, i]` is the edge j -> i. Weights are not read."""
        return cls(*convert.from_scipy(matrix, features), **options)

    @classmethod
    def from_networkx(
        cls, graph: Any, features: Any = None, *, nodelist: Sequence[Any] | None = None, **options: bool
    ) -> "Graph":
        """Row i is `nodelist[i]`: by default node i if the nodes are 0..N-1, else the i-th of `graph.nodes`.

        `features` is an array in that order, or the name of a node attribute.
        """
        arrays = convert.from_networkx(graph, features, nodelist)
        return cls(*arrays, **options | ({} if graph.is_directed() else {"undirected": True}))

    def with_features(self, features: Any) -> "Graph":
        """The same edges with other features, or with none."""
        return self._of(self.adjacency, as_features(features))._watch(features)

    def _watch(self, given: Any) -> "Graph":
        self.cached(lambda _: Watch(given, self.features), key=Watch)
        return self

    def require_unchanged(self) -> None:
        """What the graph has derived from its features would be stale if their array had been refilled."""
        if self.cached(lambda _: Watch(None, None), key=Watch).has_changed():
            raise InputError(
                "The features have been changed in place since this Graph was made. "
                "Make a new one with graph.with_features(features)."
            )

    def to(self, device: torch.device | str) -> "Graph":
        """This graph on `device`. The copy is made once."""
        device = torch.empty(0, device=device).device
        if device == self.device:
            return self
        return self.cached(lambda graph: graph._of(graph.adjacency.to(device), graph.features), key=device)

    def __repr__(self) -> str:
        return f"Graph(nodes={self.num_nodes}, edges={self.num_edges}, features={self.num_features})"

    @property
    def device(self) -> torch.device:
        return self.adjacency.device

    @property
    def num_nodes(self) -> int:
        return self.adjacency.shape[0]

    @property
    def num_edges(self) -> int:
        """Directed edges, self loops included."""
        return self.adjacency.nnz

    @property
    def num_features(self) -> int:
        return 0 if self.features is None else self.features.shape[1]

    @cached_property
    def edge_index(self) -> Tensor:
        """[2, num_edges], as PyTorch Geometric's layers take it."""
        return torch.stack([self.adjacency.indices.long(), self.adjacency.rows_of_entries()])

    @cached_property
    def in_degree(self) -> Tensor:
        return self.adjacency.offsets.diff()

    @cached_property
    def out_degree(self) -> Tensor:
        return torch.bincount(self.adjacency.indices, minlength=self.num_nodes)

    @property
    def degree(self) -> Tensor:
        """In-degree plus out-degree."""
        return self.in_degree + self.out_degree

    @cached_property
    def normalized(self) -> Csr:
        """The adjacency with edge j -> i weighing 1 / sqrt(out-degree of j * in-degree of i)."""
        return self.adjacency.scaled(
            self.in_degree.clamp(min=1).rsqrt(), self.out_degree.clamp(min=1).rsqrt()
        )

    @cached_property
    def averaging(self) -> Csr:
        """The adjacency with rows that sum to 1."""
        return self.adjacency.scaled(1 / self.in_degree.clamp(min=1))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the edges, by which a fitted calibrator knows its graph.

        Self loops alone do not tell one set of nodes from another of its size, so then the features count.
        """
        matrix = self.adjacency
        only_loops = matrix.nnz <= self.num_nodes and (matrix.indices == matrix.rows_of_entries()).all()
        return _hash([matrix.offsets, matrix.indices, *_arrays_of(self.features if only_loops else None)])

    @cached_property
    def feature_fingerprint(self) -> str | None:
        """A hash of the features, if there are any."""
        return None if self.features is None else _hash(_arrays_of(self.features))


def _arrays_of(features: Tensor | Csr | None) -> list[Tensor]:
    if isinstance(features, Csr):
        return [features.offsets, features.indices, features.entry_values()]
    return [] if features is None else [features]


def _hash(arrays: list[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(array.cpu().numpy().data)
    return digest.hexdigest()


def _require_row_per_node(features: Tensor | Csr | None, nodes: int) -> None:
    if features is not None and features.shape[0] != nodes:
        raise InputError(f"features has {features.shape[0]} rows, but the graph has {nodes} nodes.")
