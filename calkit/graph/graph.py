"""A graph that is checked once and keeps what is derived from it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from calkit.errors import InputError
from calkit.graph import convert
from calkit.graph.edges import adjacency_of, as_edge_index, is_canonical
from calkit.graph.features import Watch, as_features
from calkit.graph.types import Relation, Types, typed
from calkit.graph.weights import as_edge_weights, row_sums, weighted_adjacency
from calkit.ops.csr import Csr
from calkit.utils.caching import Caching
from calkit.utils.checks import as_integers


class Graph(Caching):
    """Edges [2, E], from source to target, and node features: dense, sparse or None.

    Repeated edges are merged. Every node gets exactly one self loop; with `self_loops=False`, loops stay as
    given. `undirected=True` adds the reverse of each edge. Dense float32 features are not copied, and must
    not change afterwards.

    `weights` has a number for each edge, and only their ratios count: they are divided by `usual_weight`,
    which is also what an added self loop weighs. Repeated edges add their weights, and an edge of weight 0 is
    left out. With `undirected=True`, an edge that is given both ways has the larger of its two weights.
    """

    adjacency: Csr  # row i lists the sources of the edges into i
    features: Tensor | Csr | None
    types: Types | None = None
    usual_weight = 1.0  # what an entry of 1 stands for, in the units of the given weights
    _with_weightless: Csr | None = None  # all edges without their weights, if some weighed 0

    def __init__(
        self,
        edge_index: Any,
        num_nodes: int | None = None,
        features: Any = None,
        *,
        weights: Any = None,
        undirected: bool = False,
        self_loops: bool = True,
    ) -> None:
        given, features = features, as_features(features)
        if num_nodes is None and features is not None:
            num_nodes = features.shape[0]
        edges, nodes = as_edge_index(edge_index, num_nodes)
        _require_row_per_node(features, nodes)
        layout = nodes, bool(undirected), bool(self_loops)
        if weights is None:
            self.adjacency = adjacency_of(edges, *layout)
        else:
            weights = as_edge_weights(weights, edges)
            self.adjacency, self.usual_weight = weighted_adjacency(edges, weights, *layout)
            self._with_weightless = None if weights.all() else adjacency_of(edges, *layout)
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

    def _like(self, device: torch.device, features: Tensor | Csr | None) -> "Graph":
        graph = self._of(self.adjacency.to(device), features)
        graph.usual_weight, graph._with_weightless = self.usual_weight, self._with_weightless
        graph.types = self.types and self.types.to(device)
        return graph

    @classmethod
    def from_relations(
        cls,
        edges: Mapping[Relation, Any],
        node_type: str,
        num_nodes: Mapping[str, int] = {},
        features: Mapping[str, Any] = {},
        *,
        weights: Mapping[Relation, Any] = {},
        undirected: bool = False,
        self_loops: bool = True,
    ) -> "Graph":
        """A graph with several types. `edges` has [2, E] for each (source type, name, target type).

        Each type numbers its nodes from 0. The result has just the nodes of `node_type`, and the edges among
        them; the rest is in `types` and `merged()`.
        """
        types = typed(edges, node_type, num_nodes, features, weights, bool(undirected))
        return cls.of_types(types, features.get(node_type), bool(self_loops))

    @classmethod
    def of_types(cls, types: Types, features: Any, self_loops: bool = True) -> "Graph":
        graph = cls._of(types.adjacency(scored_only=True, self_loops=self_loops), as_features(features))
        graph.types = types
        return graph._watch(features)

    @classmethod
    def from_csr(
        cls, offsets: Any, indices: Any, features: Any = None, *, weights: Any = None, self_loops: bool = True
    ) -> "Graph":
        """`indices[offsets[i]:offsets[i + 1]]` are the sources of the edges into node i.

        int32 indices, memory-mapped ones too, are used in place if each row is sorted and has its self loop.
        """
        offsets = as_integers(offsets, "offsets")
        adjacency = Csr(offsets, indices, max(offsets.numel() - 1, 0))
        if weights is None and adjacency.shape[0] and is_canonical(adjacency, self_loops):
            return cls._of(adjacency, as_features(features))._watch(features)
        edges = torch.stack([adjacency.indices, adjacency.rows_of_entries().int()])
        return cls(edges, adjacency.shape[0], features, weights=weights, self_loops=self_loops)

    @classmethod
    def from_pyg(
        cls, data: Any, *, node_type: str | None = None, weights: Any = None, **options: bool
    ) -> "Graph":
        """From the `edge_index` (or `adj_t`), `edge_weight`, `x` and `num_nodes` of a PyG `Data` or `Batch`.

        `weights` may be an array, the name of another attribute, or False for none.
        For a `HeteroData`, `node_type` is the type that logits and labels cover.
        """
        if convert.is_hetero_data(data):
            return cls._typed(convert.from_hetero_data(data, weights), node_type, options)
        convert.require_no_type(node_type)
        return cls(**convert.from_pyg(data, weights), **options)

    @classmethod
    def _typed(cls, arrays: convert.TypedArrays, node_type: Any, options: dict[str, bool]) -> "Graph":
        names = {name for relation in arrays["edges"] for name in relation[::2]}
        node_type = names.pop() if node_type is None and len(names) == 1 else node_type
        return cls.from_relations(node_type=node_type, **arrays, **options)

    @classmethod
    def from_dgl(
        cls,
        graph: Any,
        features: Any = None,
        *,
        node_type: str | None = None,
        weights: Any = None,
        **options: bool,
    ) -> "Graph":
        """`features` is an array or a key of `ndata`; by default "feat", if the graph has it.

        `weights` is likewise an array or a key of `edata`, by default "weight"; or False for none.
        For a heterograph, `node_type` is the type that logits and labels cover.
        """
        if not getattr(graph, "is_homogeneous", True):
            node_type = graph.ntypes[0] if node_type is None and len(graph.ntypes) == 1 else node_type
            return cls._typed(
                convert.from_heterograph(graph, node_type, features, weights), node_type, options
            )
        return cls(**convert.from_dgl(graph, features, weights), **options)

    @classmethod
    def from_scipy(
        cls, matrix: Any, features: Any = None, *, weights: bool = True, **options: bool
    ) -> "Graph":
        """A nonzero `matrix[j, i]` is the edge j -> i and, unless `weights` is False, its weight."""
        return cls(**convert.from_scipy(matrix, features, weights), **options)

    @classmethod
    def from_networkx(
        cls,
        graph: Any,
        features: Any = None,
        *,
        nodelist: Sequence[Any] | None = None,
        weights: Any = None,
        **options: bool,
    ) -> "Graph":
        """Row i is `nodelist[i]`: by default node i if the nodes are 0..N-1, else the i-th of `graph.nodes`.

        `features` is an array in that order, or the name of a node attribute. `weights` is the name of an
        edge attribute, by default "weight"; or an array in the order of `graph.edges`, or False for none.
        """
        arrays = convert.from_networkx(graph, features, nodelist, weights)
        return cls(**arrays, **options | ({} if graph.is_directed() else {"undirected": True}))

    def with_features(self, features: Any) -> "Graph":
        """The same edges with other features, or with none."""
        return self._like(self.device, as_features(features))._watch(features)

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
        return self.cached(lambda graph: graph._like(device, graph.features), key=device)

    def __repr__(self) -> str:
        kind = "" if self.weights is None else ", weighted"
        kind += f", types={self.types.counts}" if self.types else ""
        return f"Graph(nodes={self.num_nodes}, edges={self.num_edges}, features={self.num_features}{kind})"

    def without_weights(self) -> "Graph":
        """The graph that the same edges give without any weights. It is made once."""
        has_some = self.weights is not None or self._with_weightless or (self.types and self.types.weighted)
        return self.cached(_without_weights) if has_some else self

    def merged(self) -> "Graph":
        """The nodes of all types as one graph, with this graph's nodes first. It is made once.

        A node of another type gets the mean of its scored neighbours' dense features, or no sparse ones.
        """
        is_whole = self.types is None or sum(self.types.counts.values()) == self.num_nodes
        return self if is_whole else self.cached(_merged)

    def for_all_types(self, values: Tensor) -> Tensor:
        """[N, C], and for each further node of `merged()` the mean among its neighbours here."""
        return values if self.merged() is self else _extended(self.merged().adjacency, values)

    @property
    def connections(self) -> Tensor:
        """`in_degree`, with the edges from nodes of other types too."""
        return self.merged().in_degree[: self.num_nodes]

    @property
    def device(self) -> torch.device:
        return self.adjacency.device

    @property
    def num_nodes(self) -> int:
        return self.adjacency.shape[0]

    @property
    def num_scored(self) -> int:
        """The nodes that the classifier has scored. Only a merged graph has others, after them."""
        return self.types.counts[self.types.scored] if self.types else self.num_nodes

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

    @property
    def weights(self) -> Tensor | None:
        """[num_edges], for `edge_index`, in units of `usual_weight`. None if all are equal."""
        return self.adjacency.values

    @cached_property
    def in_degree(self) -> Tensor:
        """The number of edges into each node; on a weighted graph, the sum of their `weights`."""
        return row_sums(self.adjacency)

    @cached_property
    def out_degree(self) -> Tensor:
        if self.weights is not None:
            return row_sums(self.adjacency.T)
        return torch.bincount(self.adjacency.indices, minlength=self.num_nodes)

    @property
    def degree(self) -> Tensor:
        """In-degree plus out-degree."""
        return self.in_degree + self.out_degree

    @cached_property
    def normalized(self) -> Csr:
        """The adjacency with edge j -> i divided by sqrt(out-degree of j * in-degree of i)."""
        return self.adjacency.scaled(_divisor(self.in_degree).rsqrt(), _divisor(self.out_degree).rsqrt())

    @cached_property
    def averaging(self) -> Csr:
        """The adjacency with rows that sum to 1."""
        return self.adjacency.scaled(1 / _divisor(self.in_degree))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the edges and their weights, by which a fitted calibrator knows its graph.

        Self loops alone do not tell one set of nodes from another of its size, so then the features count.
        """
        matrix = self.adjacency
        edges = [matrix.offsets, matrix.indices, *_arrays_of(self.weights)]
        if self.types:
            return _hash([*edges, *self.types.arrays()])
        only_loops = matrix.nnz <= self.num_nodes and (matrix.indices == matrix.rows_of_entries()).all()
        return _hash([*edges, *_arrays_of(self.features if only_loops else None)])

    @cached_property
    def feature_fingerprint(self) -> str | None:
        """A hash of the features, if there are any."""
        return None if self.features is None else _hash(_arrays_of(self.features))


def _without_weights(graph: Graph) -> Graph:
    matrix = (graph._with_weightless or graph.adjacency).to(graph.device)
    plain = Graph._of(Csr(matrix.offsets, matrix.indices, graph.num_nodes), graph.features)
    plain.types = graph.types and graph.types.without_weights()
    return plain


def _merged(graph: Graph) -> Graph:
    assert graph.types is not None
    adjacency, features = graph.types.cached(_all_relations), graph.features
    if isinstance(features, Csr):
        offsets = pad(features.offsets, (0, adjacency.shape[0] - graph.num_nodes), value=features.nnz)
        features = Csr(offsets, features.indices, features.shape[1], features.values)
    elif features is not None:
        features = _extended(adjacency, features)
    merged = Graph._of(adjacency, features)
    merged.types = graph.types
    return merged


def _all_relations(types: Types) -> Csr:
    return types.adjacency(scored_only=False)


def _extended(adjacency: Csr, values: Tensor) -> Tensor:
    """A node without neighbours among the first gets the mean of all those."""
    nodes, count = torch.arange(adjacency.shape[0], device=values.device), len(values)
    edges = adjacency.cached(lambda whole: whole.select(nodes[count:], nodes[:count]), key=(_extended, count))
    totals = row_sums(edges)[:, None]
    return torch.cat([values, torch.where(totals > 0, edges @ values / totals, values.mean(0))])


def _divisor(degree: Tensor) -> Tensor:
    return degree.where(degree > 0, 1)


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
