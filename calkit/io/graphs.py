"""From the edge files of a job to its graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from calkit import spill
from calkit.errors import InputError, listing
from calkit.graph import Graph
from calkit.graph.types import Relation
from calkit.io.formats.cells import distinct
from calkit.io.inputs import Inputs, Layout
from calkit.io.join import Nodes
from calkit.io.roles import relations
from calkit.io.roles.edges import EdgeList
from calkit.utils.files import blaming


@dataclass
class GraphReader:
    """With `adds_nodes`, no file has said which nodes there are, so every end of an edge is one."""

    result: Inputs
    features: Any
    adds_nodes: bool

    def plain(self, edges: EdgeList) -> Graph:
        result, ends = self.result, [end.keys for end in edges.ends]
        with blaming(edges.file.path, (pa.ArrowException,)):
            if self.adds_nodes:
                ids, places = distinct(*ends)
                result.grow(result.nodes.with_ends(str(edges.file.path), ids))
                edge_index = result.nodes.find(ids).astype(np.int32)[places].reshape(2, -1)
            else:
                edge_index = spill.empty((2, len(edges)), np.int32)
                np.stack([result.nodes.find(end) for end in ends], out=edge_index)
        options: dict[str, Any] = {"weights": edges.weights, "undirected": not result.layout.directed}
        return Graph(edge_index, len(result.nodes), self.features, **options)

    def typed(self, files: Sequence[EdgeList], table: relations.TypeTable | None, fitted: Layout) -> Graph:
        if spill.current():
            raise InputError(
                "A graph with several types or relations must fit in memory. Pass a larger --memory and no "
                "--scheduler, or just the edges among the scored nodes, without columns of types."
            )
        layout, parts = self.result.layout, list[tuple[Relation, EdgeList]]()
        node_type = None if layout.node_type == relations.UNTYPED else layout.node_type
        for edges in files:
            with blaming(edges.file.path, (pa.ArrowException,)):
                own = list(relations.by_relation(edges, node_type, table))
            edges.notes.append(f"relations {listing([' '.join(key) for key, _ in own])}")
            parts += own
        found = relations.with_names(parts)
        layout.node_type = scored = relations.scored_type(list(found), layout.node_type)
        nodes = self._nodes(found, scored)
        edge_index = {key: _numbered(lists, nodes[key[0]], nodes[key[2]]) for key, lists in found.items()}
        weights: dict[Relation, Any] = {key: relations.joined_weights(lists) for key, lists in found.items()}
        if len(files) == 1 and len(found) > 1:
            # A table of several relations may have no row for a rare one.
            edge_index = dict.fromkeys(fitted.relations, np.empty((2, 0), np.int32)) | edge_index
        layout.relations, counts = sorted(edge_index), {name: len(each) for name, each in nodes.items()}
        options: dict[str, Any] = {"weights": weights, "undirected": not layout.directed}
        return Graph.from_relations(edge_index, scored, counts, {scored: self.features}, **options)

    def _nodes(self, found: dict[Relation, list[EdgeList]], scored: str) -> dict[str, Nodes]:
        """The other types have just the nodes that their edges name."""
        if self.adds_nodes:
            ids = distinct(*relations.ids_of(found, scored))[0]
            self.result.grow(self.result.nodes.with_ends("the edges", ids))
        others = {name for key in found for name in key[::2]} - {scored}
        with blaming("The edges"):
            nodes = {name: Nodes.of("the edges", *relations.ids_of(found, name)) for name in others}
        return nodes | {scored: self.result.nodes}


def _numbered(lists: list[EdgeList], sources: Nodes, targets: Nodes) -> np.ndarray:
    parts = []
    for edges in lists:
        with blaming(edges.file.path, (pa.ArrowException,)):
            parts.append(np.stack([sources.find(edges.ends[0].keys), targets.find(edges.ends[1].keys)]))
    return np.hstack(parts)
