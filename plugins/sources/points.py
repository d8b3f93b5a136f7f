"""The points by which `lookalikes` compares nodes, for a graph's nodes and for new ones."""

from functools import partial, reduce

import torch
from torch import Tensor

from calkit import Csr
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.embedding import (
    COMPONENTS,
    Components,
    balanced,
    beside,
    components_of,
    lift_of,
    on_sphere,
    sample_of,
    standardising,
    word_weights,
)
from calkit_plugins.sources.known_labels import KnownLabels, hop, spreading, strips_of
from calkit_plugins.sources.newcomers import Newcomers


def sample(data: KnownLabels) -> Tensor | None:
    """The nodes that place the components and the centres, or None for all."""
    return data.batch.graph.cached(sample_of) if data.is_large else None


def points_of(data: KnownLabels) -> dict[str, Rowwise]:
    """By the node's own components, and by those together with the ones within two hops."""
    graph, chosen = data.batch.graph, sample(data)
    features, spread = graph.cached(balanced), graph.cached(spreading)
    components = data.of_graph(Components, lambda: components_of(features, graph.num_features, chosen))
    own = Rowwise(components, features, width=COMPONENTS)
    if isinstance(features, Csr) or not data.is_large:
        # Many dense rows are projected again wherever they are needed, which saves a table.
        own = data.of_graph("own", own.whole, wide=True)
    around = data.of_graph("around", lambda: _after_hops(spread, own, 2), wide=True)
    lifts = data.of_graph(lift_of, lambda: torch.stack([lift_of(own, chosen), lift_of(around, chosen)]))
    if data.batch.kept is not None:
        keep_balancing(data)
        data.batch.keep(axes=components.axes, mean_components=components.mean, lifts=lifts)
        data.batch.keep(components=own.filled(), near_components=_after_hops(spread, own, 1))
    alone = Rowwise(partial(on_sphere, lifts[0]), own)
    return {"own": alone, "context": Rowwise(beside, alone, Rowwise(partial(on_sphere, lifts[1]), around))}


def _after_hops(spread: Csr, values: Rowwise, hops: int) -> Tensor:
    table = values.filled()
    for strip in strips_of(table):
        strip.copy_(reduce(lambda part, _: hop(spread, part), range(hops), strip))
    return table


def new_points(data: Newcomers) -> dict[str, Tensor]:
    new, kept = data.new, data.new.kept
    own = data.features_times(kept["axes"], data.balanced).sub_(kept["mean_components"])
    near = data.spread(new.at_neighbours("components")).addcmul_(data.loop, own)
    # A neighbour's first hop was taken before it had the new edge.
    before = (data.their_degree - data.weights).add_(1).sqrt_()
    theirs = new.at_neighbours("near_components").mul_(before).add_(data.sent(own * data.scale))
    around = data.spread(theirs.mul_(data.their_scale)).addcmul_(data.loop, near)
    alone = on_sphere(kept["lifts"][0], own)
    return {"own": alone, "context": beside(alone, on_sphere(kept["lifts"][1], around))}


def keep_balancing(data: KnownLabels) -> None:
    graph = data.batch.graph
    if isinstance(graph.features, Csr):
        data.batch.keep(word_weights=graph.cached(word_weights))
    else:
        mean, scale = graph.cached(standardising)
        data.batch.keep(feature_mean=mean, feature_scale=scale)
