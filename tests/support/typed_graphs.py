"""Papers whose authors tell their class and whose venues do not."""

from types import SimpleNamespace

import pytest
import torch

import calkit

WRITES, PRINTS = ("author", "writes", "paper"), ("venue", "prints", "paper")


@pytest.fixture
def papers(toy):
    generator, nodes = torch.Generator().manual_seed(0), torch.arange(300)
    twice = nodes.repeat(2)
    authors = toy.labels[twice] + 4 * torch.randint(20, (600,), generator=generator)
    authors[::9] = torch.randint(80, authors[::9].shape, generator=generator)
    venues = torch.randint(60, (1200,), generator=generator)
    edges = {WRITES: torch.stack([authors, twice]), PRINTS: torch.stack([venues, nodes.repeat(4)])}
    graph = calkit.Graph.from_relations(edges, "paper", features={"paper": toy.features})
    return SimpleNamespace(**vars(toy) | {"edges": edges, "graph": graph})
