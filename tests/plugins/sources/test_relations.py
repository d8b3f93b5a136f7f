"""Evidence by relation against its dense definition."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from calkit import Batch, Context, Graph
from calkit_plugins.sources.known_labels import KnownLabels
from calkit_plugins.sources.neighbours import log_share
from calkit_plugins.sources.relations import along

RELATIONS = [("a", "to", "b"), ("b", "from", "a"), ("a", "within", "a")]


def columns(graph, relation, logits, known):
    context = Context(graph, logits, known=known).for_modules()
    return torch.stack([each.filled() for each in along(relation, KnownLabels(Batch(context)))], 1)[:20]


@given(st.integers(0, 10**6), st.sampled_from(RELATIONS), st.booleans())
def test_walks_reach_other_nodes_and_never_bring_a_label_back(seed, relation, weighted):
    generator = torch.Generator().manual_seed(seed)
    edges = {key: torch.randint(20, (2, 50), generator=generator) for key in RELATIONS}
    weights = {key: torch.rand(50, generator=generator) for key in RELATIONS if weighted}
    graph = Graph.from_relations(edges, "a", {"a": 20, "b": 20}, weights=weights)
    logits, known = torch.randn(20, 3, generator=generator), torch.randint(-1, 3, (20,), generator=generator)
    found = columns(graph, relation, logits, known)
    for node in range(3):
        other = columns(graph, relation, logits, known.index_fill(0, torch.tensor(node), -1))
        torch.testing.assert_close(other[node], found[node], rtol=0, atol=1e-3)
    if not weighted:
        dense = torch.zeros(20, 20).index_put_(tuple(edges[relation]), torch.ones(()))
        dense = dense.T if relation[0] == "b" else dense
        walks = (
            dense.maximum(dense.T) if relation[1] == "within" else dense / dense.sum(0).clamp(min=1) @ dense.T
        )
        labels = (known[:, None] == torch.arange(3)).float()
        torch.testing.assert_close(
            found[:, 1], log_share(walks.fill_diagonal_(0) @ labels), rtol=0, atol=1e-3
        )
