"""Evidence by relation, on a graph with several types. No matrix of two-step paths is ever formed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from calkit import Csr, Graph, InputError
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.catalog import Source
from calkit_plugins.sources.known_labels import KnownLabels, between, damped
from calkit_plugins.sources.neighbours import if_known, log_share, surprise
from calkit_plugins.sources.newcomers import Newcomers

Relation = tuple[str, str, str]
_MOST_RELATIONS = 16  # few labels cannot fit more; the smaller ones count through the merged graph


@dataclass(frozen=True)
class Walk:
    """The paths from a scored node to another: `last @ first`, or `last` alone within one type.

    `returning` [N, 1] is the weight of those that end where they began.
    """

    first: Csr | None
    last: Csr
    returning: Tensor | float = 0.0

    @classmethod
    def of(cls, graph: Graph, relation: Relation, shared: bool) -> Self:
        """If `shared`, the paths through a middle node weigh 1 together, so that a hub counts little."""
        assert graph.types is not None
        matrix, (source, _, target) = graph.types.relations[relation], relation
        if source == target:
            edges = torch.stack([matrix.indices.long(), matrix.rows_of_entries()])
            return cls(None, between(Graph(edges, matrix.shape[0], weights=matrix.values)))
        matrix = matrix if target == graph.types.scored else matrix.T
        last = twice = matrix
        if matrix.values is not None:
            weights = damped(matrix.values)
            last, twice = (Csr(matrix.offsets, matrix.indices, matrix.shape[1], weights**n) for n in (1, 2))
        sizes = (last.T @ torch.ones(last.shape[0], 1, device=last.device)).clamp(min=1)
        step = 1 / sizes if shared else torch.ones_like(sizes)
        return cls(last.T.scaled(step[:, 0]), last, twice @ step)

    def __call__(self, values: Tensor) -> Tensor:
        """The sum of values, none of them negative, over the other nodes that each node's walks reach."""
        own = values[: self.last.shape[0]]
        reached = self.last @ (own if self.first is None else self.first @ own)
        return pad(reached.sub_(self.returning * own).clamp_(min=0), (0, 0, 0, len(values) - len(own)))


def along(relation: Relation, data: KnownLabels) -> Iterator[Rowwise]:
    """The labels that a relation leads to: counted, as shares, and against what was predicted for them.

    Then the classifier's predictions there.
    """
    graph = data.batch.graph
    if graph.types is None or relation not in graph.types.relations:
        raise InputError(
            f"evidence was fitted on a graph with the relation {relation}, but this one lacks it."
        )
    counted, walk = graph.cached(partial(_walks, relation), key=(Walk, relation))
    labels = data.labels.filled()
    yield Rowwise(torch.log1p, counted(labels))
    votes = walk(labels)
    yield Rowwise(log_share, votes)
    yield Rowwise(surprise, votes, walk(Rowwise(if_known, data.probs, data.known).filled()))
    yield Rowwise(log_share, walk(data.probs.filled()))


def _walks(relation: Relation, graph: Graph) -> tuple[Walk, Walk]:
    return Walk.of(graph, relation, shared=False), Walk.of(graph, relation, shared=True)


def _no_new_nodes(_: Newcomers) -> Iterator[Tensor]:
    raise InputError("evidence cannot score new nodes of a graph with several types.")


def by_relation(relations: tuple[Relation, ...]) -> list[Source]:
    return [Source(partial(along, relation), _no_new_nodes, 4) for relation in relations[:_MOST_RELATIONS]]
