"""Evidence from a node's surroundings, as [rows, K] columns that ignore a row's own label."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from calkit_plugins.sources.known_labels import FOLDS, KnownLabels, spreading

_FLOOR = 0.02
_WALKS = 20_000  # diffusion stops once a typical node has so many walks: by then it has mixed


def log_share(mass: Tensor) -> Tensor:
    """Each class's log share, floored so that no absence is damning. It is flat where mass is scarce."""
    return (mass / (mass.sum(1, keepdim=True) + _FLOOR)).add_(_FLOOR).log_()


def neighbours(scene: KnownLabels) -> Iterator[Tensor]:
    """The neighbours' known labels: counted, and against what the classifier predicted for them."""
    votes = scene.batch.take(scene.votes)
    yield votes.log1p()
    expected = scene.around_rows(scene.probs * (scene.known >= 0)[:, None])
    yield 4 * (votes - expected) / (votes.sum(1, keepdim=True) + 1)


def two_hops(scene: KnownLabels) -> Iterator[Tensor]:
    """The labels at which a random walk of two steps ends, unless it has come back."""
    take, step = scene.batch.take, 1 / scene.degree.clamp(min=1)
    returned = scene.around_rows(step) * take(scene.labels)
    yield log_share((scene.around_rows(step * scene.votes) - returned).clamp_(min=0) * take(step))


def diffusion(scene: KnownLabels) -> Iterator[Tensor]:
    """The labels that walks of three to ten steps reach. Each row hears only from the other folds."""
    hops = min(int(math.log(_WALKS) / math.log(max(scene.degree.mean().item() + 1, 2))), 10)
    spread, fold = scene.batch.graph.cached(spreading), scene.folds[:, None]
    mass = torch.zeros_like(scene.batch.logits)
    for part in range(FOLDS if hops > 2 else 0):
        heat, listens = spread @ (spread @ (scene.labels * (fold == part))), scene.batch.take(fold) != part
        for _ in range(hops - 2):
            heat = spread @ heat
            mass.addcmul_(scene.batch.take(heat), listens)
    yield log_share(mass)


def compatibility(scene: KnownLabels) -> Iterator[Tensor]:
    """How likely the neighbours' labels are next to each class, by the counts of edges between known nodes.

    It serves graphs in which like does not link to like.
    """
    known = scene.known >= 0
    pairs = scene.labels[known].T.double() @ scene.votes[known].double() + 1
    own, votes = scene.batch.take(scene.labels).double(), scene.batch.take(scene.votes).double()
    count, alike = votes.sum(1, keepdim=True), (own * votes).sum(1, keepdim=True)
    # A known row of class y has added its votes to row y and to column y of the counts. Take them out again.
    added = votes * own.sum(1, keepdim=True)
    change = (-(added + own * alike) / (own @ pairs).clamp(min=1)).log1p()
    correction = torch.where(own > 0, (votes * change).sum(1, keepdim=True), alike * change)
    likelihood = votes @ pairs.log().T + correction - count * (pairs.sum(1) - added - own * count).log()
    # Neighbours are not independent witnesses, so n of them count as sqrt(n).
    yield (likelihood / count.clamp(min=1).sqrt()).log_softmax(1).clamp_(min=-8).float()


def predictions(scene: KnownLabels) -> Iterator[Tensor]:
    """The classifier's mean prediction over one hop, over two, and over the whole graph."""
    yield log_share(scene.batch.take(scene.guesses))
    yield log_share(scene.around_rows(scene.guesses / scene.degree.clamp(min=1)))
    usual = scene.probs.mean(0)
    yield (usual * len(usual) + _FLOOR).log().expand(scene.batch.size, -1)
