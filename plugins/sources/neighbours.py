"""Evidence from a node's surroundings, as [rows, K] columns that ignore a row's own label."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from calkit_plugins.sources.known_labels import FOLDS, KnownLabels, reused, spreading

_FLOOR = 0.02  # of a share, so that a class that is missing nearby costs at most ln 50
_WALKS = 20_000  # diffusion stops once a typical node has so many walks: by then it has mixed


def log_share(mass: Tensor) -> Tensor:
    """Each class's log share, floored so that no absence is damning. It is flat where mass is scarce."""
    return (mass / (mass.sum(1, keepdim=True) + _FLOOR)).add_(_FLOOR).log_()


def neighbours(data: KnownLabels) -> Iterator[Tensor]:
    """The neighbours' known labels: counted, and against what the classifier predicted for them."""
    votes = data.batch.take(data.votes)
    yield votes.log1p()
    expected = data.around_rows(data.probs * (data.known >= 0)[:, None])
    # The factor gives this column the size of the others, whose prior it shares.
    yield 4 * (votes - expected) / (votes.sum(1, keepdim=True) + 1)


def two_hops(data: KnownLabels) -> Iterator[Tensor]:
    """The labels at which a random walk of two steps ends, unless it has come back."""
    take, step = data.batch.take, 1 / data.degree.clamp(min=1)
    returned = data.around_and_back(step) * take(data.labels)
    yield log_share((data.around_rows(step * data.votes) - returned).clamp_(min=0) * take(step))


def diffusion(data: KnownLabels) -> Iterator[Tensor]:
    """The labels that walks of three to ten steps reach.

    Nodes are split into folds, and a row leaves out its own.
    """
    yield log_share(
        data.batch.take(reused(data.batch.context, diffusion, data.known, lambda: _reached(data)))
    )


def _reached(data: KnownLabels) -> Tensor:
    hops = min(int(math.log(_WALKS) / math.log(max(data.degree.mean().item() + 1, 2))), 10)
    spread, fold = data.batch.graph.cached(spreading), data.folds[:, None]
    mass = torch.zeros_like(data.labels)
    for part in range(FOLDS if hops > 2 else 0):
        heat, is_other = spread @ (spread @ (data.labels * (fold == part))), fold != part
        for _ in range(hops - 2):
            heat = spread @ heat
            mass.addcmul_(heat, is_other)
    return mass


def compatibility(data: KnownLabels) -> Iterator[Tensor]:
    """How likely the neighbours' labels are next to each class, by the counts of edges between known nodes.

    It serves graphs in which like does not link to like.
    """
    known = data.known >= 0
    pairs = data.labels[known].T.double() @ data.votes[known].double() + 1
    own, votes = data.batch.take(data.labels).double(), data.batch.take(data.votes).double()
    count, alike = votes.sum(1, keepdim=True), (own * votes).sum(1, keepdim=True)
    # A known row of class y has added its votes to row y and to column y of the counts. Take them out again.
    added = votes * own.sum(1, keepdim=True)
    change = (-(added + own * alike) / (own @ pairs).clamp(min=1)).log1p()
    correction = torch.where(own > 0, (votes * change).sum(1, keepdim=True), alike * change)
    likelihood = votes @ pairs.log().T + correction - count * (pairs.sum(1) - added - own * count).log()
    # Neighbours are not independent witnesses, so n of them count as sqrt(n).
    # The floor keeps one rare pair of classes from ruling a class out.
    yield (likelihood / count.clamp(min=1).sqrt()).log_softmax(1).clamp_(min=-8).float()


def predictions(data: KnownLabels) -> Iterator[Tensor]:
    """The classifier's mean prediction over one hop, over two, and over the whole graph."""
    yield log_share(data.batch.take(data.predicted))
    yield log_share(data.around_rows(data.predicted / data.degree.clamp(min=1)))
    usual = data.probs.mean(0)
    yield (usual * len(usual) + _FLOOR).log().expand(data.batch.size, -1)
