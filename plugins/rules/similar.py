"""Each node's nearest neighbours by the cosine of their features, without a table of all pairs."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from calkit import Csr, Graph

NEAREST = 20
# With more pairs than this, the nearest are sought among a fixed sample of the nodes, which has a least size.
_MOST_PAIRS, _LEAST_SAMPLE = 2 * 10**9, 10_000
_RUN = 16  # rows whose maximum stands for them in a first, cheaper search
_BLOCK = 1 << 23  # similarities at a time


def similar_nodes(graph: Graph) -> Csr:
    """Row i averages over its nearest nodes, weighted by cosine; or over itself, if none is like it."""
    unit, n = _unit_rows(graph), graph.num_nodes
    pool = torch.randperm(n, generator=torch.Generator().manual_seed(0))
    pool = pool[: max(_MOST_PAIRS // n, _LEAST_SAMPLE)].sort().values.to(graph.device)
    others = unit.select(pool) if isinstance(unit, Csr) else unit[pool]
    place = torch.full((n,), -1, device=graph.device).index_copy_(0, pool, torch.arange(len(pool)).to(pool))
    nodes = torch.arange(n, device=graph.device)
    found = [_nearest(unit, rows, others, place) for rows in nodes.split(max(_BLOCK // len(pool), 1))]
    weights, nearest = torch.cat([each[0] for each in found]), pool[torch.cat([each[1] for each in found])]
    alone = weights[:, 0] <= 0
    weights[alone, 0], nearest[alone, 0] = 1, nodes[alone]
    weights = normalize(weights.clamp_(min=0), p=1)
    return Csr(torch.arange(n + 1) * nearest.shape[1], nearest.flatten(), n, weights.flatten())


def _unit_rows(graph: Graph) -> Tensor | Csr:
    features = graph.features
    assert features is not None
    if not isinstance(features, Csr):
        return normalize(features)
    values, width = features.entry_values(), features.shape[1]
    squares = Csr(features.offsets, features.indices, width, values**2) @ values.new_ones(width, 1)
    return features.scaled(squares[:, 0].clamp(min=1e-24).rsqrt())


def _nearest(unit: Tensor | Csr, rows: Tensor, others: Tensor | Csr, place: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and the places among `others` of those nearest to each of `rows`, but for itself."""
    own = unit.select(rows).to_dense() if isinstance(unit, Csr) else unit[rows]
    cosines = others @ own.T.contiguous()
    among = (place[rows] >= 0).nonzero()[:, 0]
    cosines[place[rows[among]], among] = -1
    return _largest(cosines)


def _largest(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's NEAREST largest entries, and their rows. They lie in the runs with the largest maxima."""
    (length, width), runs = table.shape, len(table) // _RUN
    if runs <= NEAREST:
        return table.T.topk(min(NEAREST, length))
    maxima = table[: runs * _RUN].view(runs, _RUN, width).amax(1)
    best = maxima.T.contiguous().topk(NEAREST, sorted=False).indices
    steps = torch.arange(length, device=table.device)
    inside = (best[:, :, None] * _RUN + steps[:_RUN]).flatten(1)
    places = torch.cat([inside, steps[runs * _RUN :].expand(width, -1)], dim=1)
    values, chosen = table.T.gather(1, places).topk(NEAREST)
    return values, places.gather(1, chosen)
