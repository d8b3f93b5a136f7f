"""Evidence from a node's surroundings, as [N, K] columns that ignore a row's own label.

After each source comes its last hop for new nodes.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from calkit import Csr, ops
from calkit_plugins.sources.blocks import Rowwise, block_size, new_table, sparse_rows
from calkit_plugins.sources.known_labels import FOLDS, KnownLabels, hop, one_hot, spreading
from calkit_plugins.sources.newcomers import Newcomers

_FLOOR = 0.02  # of a share, so that a class that is missing nearby costs at most ln 50
_WALKS = 20_000  # diffusion stops once a typical node has so many walks: by then it has mixed
_LEAST_CLASSES, _MOST_TURNS = 4, 16  # diffusion spreads a few classes at a time, for all folds at once


def log_share(mass: Tensor) -> Tensor:
    """Each class's log share, floored so that no absence is damning. It is flat where mass is scarce."""
    return (mass / (mass.sum(1, keepdim=True) + _FLOOR)).add_(_FLOOR).log_()


def _per_neighbour(values: Tensor, degree: Tensor) -> Tensor:
    return values * degree.clamp(min=1).reciprocal_()


def neighbours(data: KnownLabels) -> Iterator[Rowwise]:
    """The neighbours' known labels: counted, and against what the classifier predicted for them."""
    votes = data.votes()
    yield Rowwise(torch.log1p, votes)
    yield Rowwise(surprise, votes, data.around(Rowwise(if_known, data.probs, data.known)))


def new_neighbours(data: Newcomers) -> Iterator[Tensor]:
    yield data.votes.log1p()
    yield surprise(data.votes, data.around(data.their_probs * data.their_labels.sum(1, keepdim=True)))


def if_known(probs: Tensor, known: Tensor) -> Tensor:
    return probs * (known >= 0)[:, None]


def surprise(votes: Tensor, expected: Tensor) -> Tensor:
    # The factor gives this column the size of the others, whose prior it shares.
    return (votes - expected).mul_(4).div_(votes.sum(1, keepdim=True).add_(1))


def two_hops(data: KnownLabels) -> Iterator[Rowwise]:
    """The labels at which a random walk of two steps ends, unless it has come back."""
    votes = data.votes()
    data.batch.keep(votes=votes)
    reached = data.around(Rowwise(_per_neighbour, votes, data.degree))
    returns = data.around_and_back(Rowwise(lambda degree: 1 / degree.clamp(min=1), data.degree))
    yield Rowwise(_not_returned, reached, returns, data.labels, data.degree)


def new_two_hops(data: Newcomers) -> Iterator[Tensor]:
    reached = data.around(_per_neighbour(data.new.at_neighbours("votes"), data.their_degree))
    yield log_share(_per_neighbour(reached, data.degree))


def _not_returned(reached: Tensor, returns: Tensor, labels: Tensor, degree: Tensor) -> Tensor:
    return log_share(_per_neighbour((reached - returns * labels).clamp_(min=0), degree))


def diffusion(data: KnownLabels) -> Iterator[Rowwise]:
    """The labels that walks of three to ten steps reach.

    Nodes are split into folds, and a row leaves out its own.
    """
    hops = min(int(math.log(_WALKS) / math.log(max(data.degree.mean().item() + 1, 2))), 10)
    mass = new_table(data.batch.context.logits, len(data.known))
    width = max(_LEAST_CLASSES, data.classes // _MOST_TURNS)
    for first in range(0, data.classes if hops > 2 else 0, width):
        part = mass[:, first : first + width]
        Rowwise(_other_folds, _reached(data, first, part.shape[1], hops), data.folds).filled(out=part)
    if data.batch.kept is not None:
        data.batch.keep(diffused=_one_step_short(data, hops))
    yield Rowwise(log_share, mass)


def new_diffusion(data: Newcomers) -> Iterator[Tensor]:
    """It is as if a little of each fold were left out. The divisor adds the steps on the self loop."""
    mass = data.spread(data.new.at_neighbours("diffused"))
    yield log_share(mass.mul_(1 - 1 / FOLDS).div_((1 - data.loop).clamp_(min=0.5)))


def _one_step_short(data: KnownLabels, hops: int) -> Tensor:
    spread = data.batch.graph.cached(spreading)
    heat = hop(spread, data.labels.filled())
    total = new_table(heat, len(heat))
    for _ in range(hops - 2):
        heat = hop(spread, heat)
        total += heat
    return total


def _reached(data: KnownLabels, first: int, classes: int, hops: int) -> Tensor:
    """[N, FOLDS * classes]: what arrives from each fold's labels, for so many classes from `first` on."""
    spread = data.batch.graph.cached(spreading)
    nodes = ((data.known >= first) & (data.known < first + classes)).nonzero()[:, 0]
    heat = _first_step(
        spread, nodes, data.folds[nodes] * classes + data.known[nodes] - first, FOLDS * classes
    )
    for _ in range(2):
        heat = hop(spread, heat)
    total = heat
    for _ in range(hops - 3):
        heat = hop(spread, heat)
        total += heat
    return total


def _first_step(spread: Csr, nodes: Tensor, columns: Tensor, width: int) -> Tensor:
    """spread @ a table with a 1 at each node's column. The matrix is symmetric, so their rows are enough."""
    heat = torch.zeros(spread.shape[0] * width, device=spread.device)
    size = block_size(spread)
    for some, theirs in zip(nodes.split(size), columns.split(size), strict=True):
        edges = sparse_rows(spread, some)
        places = edges.indices.long() * width + theirs[edges.rows_of_entries()]
        heat.index_add_(0, places, edges.entry_values())
    return heat.view(-1, width)


def _other_folds(reached: Tensor, fold: Tensor) -> Tensor:
    classes = reached.shape[1] // FOLDS
    places = torch.arange(reached.shape[1], device=fold.device)
    others = (places // classes != torch.arange(FOLDS, device=fold.device)[:, None]).float()
    return ops.linear(reached * others.index_select(0, fold), one_hot(places % classes, classes))


def compatibility(data: KnownLabels) -> Iterator[Rowwise]:
    """How likely the neighbours' labels are next to each class, by the counts of edges between known nodes.

    It serves graphs in which like does not link to like.
    """
    votes = data.votes()
    pairs = Rowwise(_pairs, data.known, votes).summed(data.labelled) + 1
    log_shares = (pairs / pairs.sum(1, keepdim=True)).log().T.contiguous()
    data.batch.keep(log_pair_shares=log_shares)
    yield Rowwise(partial(_compatible, pairs, log_shares), votes, data.known)


def new_compatibility(data: Newcomers) -> Iterator[Tensor]:
    votes = data.votes.double()
    yield _tempered(votes @ data.new.kept["log_pair_shares"], votes)


def _pairs(known: Tensor, votes: Tensor) -> Tensor:
    return one_hot(known, votes.shape[1]).T.double() @ votes.double()


def _compatible(pairs: Tensor, log_shares: Tensor, votes: Tensor, known: Tensor) -> Tensor:
    votes, rows = votes.double(), (known >= 0).nonzero()[:, 0]
    likelihood = votes @ log_shares
    return _tempered(likelihood.index_add_(0, rows, _without_own(pairs, votes[rows], known[rows])), votes)


def _without_own(pairs: Tensor, votes: Tensor, known: Tensor) -> Tensor:
    """Takes out a known row's votes, which are in the row and the column of its class in `pairs`."""
    own = known[:, None]
    count, alike = votes.sum(1, keepdim=True), votes.gather(1, own)
    change = votes.scatter_add(1, own, alike).div_(pairs[known]).neg_().log1p_()
    correction = (alike * change).scatter_(1, own, (votes * change).sum(1, keepdim=True))
    return correction - count * votes.scatter_add(1, own, count).div_(pairs.sum(1)).neg_().log1p_()


def _tempered(likelihood: Tensor, votes: Tensor) -> Tensor:
    # Neighbours are not independent witnesses, so n of them count as sqrt(n).
    likelihood = likelihood.mul_(votes.sum(1, keepdim=True).clamp_(min=1).rsqrt_()).float()
    # The floor keeps one rare pair of classes from ruling a class out.
    return likelihood.log_softmax(1).clamp_(min=-8)


def predictions(data: KnownLabels) -> Iterator[Rowwise]:
    """The classifier's mean prediction over one hop, over two, and over the whole graph."""
    predicted, usual = data.around(data.probs), (data.usual * data.classes + _FLOOR).log()
    data.batch.keep(predicted=predicted, usual=usual)
    yield Rowwise(log_share, predicted)
    yield Rowwise(log_share, data.around(Rowwise(_per_neighbour, predicted, data.degree)))
    yield Rowwise(usual.expand_as, predicted)


def new_predictions(data: Newcomers) -> Iterator[Tensor]:
    yield log_share(data.around(data.their_probs))
    predicted = data.new.at_neighbours("predicted").add_(data.sent(data.log_probs.exp()))
    yield log_share(data.around(_per_neighbour(predicted, data.their_degree)))
    yield data.new.kept["usual"].expand_as(data.log_probs)
