"""Each source of evidence against its definition, and its blindness to a node's own label."""

import math

import networkx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import MultinomialNB

import calkit
from calkit import Batch, Context
from calkit_plugins.sources import blocks, embedding, known_labels, ridge
from calkit_plugins.sources.catalog import SOURCES
from calkit_plugins.sources.known_labels import KnownLabels
from calkit_plugins.sources.neighbours import log_share

NODES, CLASSES = 60, 3


def small_context(seed, *, sparse=True, undirected=True, self_loops=True, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    features = torch.rand(NODES, 70, generator=generator)
    features = features * (features > 0.8) if sparse else features
    edges = torch.randint(NODES, (2, 120), generator=generator)
    weights = torch.randn(120, generator=generator).mul(4).exp() if weighted else None
    graph = calkit.Graph(
        edges, NODES, features, weights=weights, undirected=undirected, self_loops=self_loops
    )
    known = torch.randint(-1, CLASSES, (NODES,), generator=generator)
    return Context(graph, torch.randn(NODES, CLASSES, generator=generator), known=known)


def columns(name, context, known=None, rows=None):
    context = Context(context.graph, context.logits, known=context.known if known is None else known)
    return torch.stack(
        [each.filled() for each in SOURCES[name].columns(KnownLabels(Batch(context, rows)))], dim=1
    )


def hidden(known, node):
    return known.index_fill(0, torch.tensor(node), -1)


@pytest.mark.parametrize("name", SOURCES)
def test_a_label_changes_no_evidence_of_its_own_node(name):
    for seed, flag in enumerate([True, False]):
        context = small_context(seed, sparse=flag, undirected=flag, self_loops=flag)
        before, others_moved = columns(name, context), False
        assert before.shape == (NODES, SOURCES[name].count, CLASSES)
        for node in range(8):
            for label in (-1, (int(context.known[node]) + 1) % CLASSES):
                after = columns(name, context, context.known.index_fill(0, torch.tensor(node), label))
                torch.testing.assert_close(after[node], before[node], rtol=0, atol=1e-4)
                others_moved |= not torch.allclose(after, before, atol=1e-3)
        assert others_moved == (name != "predictions" and (flag or name != "words"))


@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.booleans(), st.integers(0, NODES - 1))
def test_no_walk_carries_a_label_back(seed, undirected, self_loops, weighted, node):
    context = small_context(seed, undirected=undirected, self_loops=self_loops, weighted=weighted)
    for name in ("neighbours", "two_hops", "diffusion", "compatibility"):
        without = columns(name, context, hidden(context.known, node))
        torch.testing.assert_close(columns(name, context)[node], without[node], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", SOURCES)
def test_some_rows_get_what_they_get_among_all(name):
    context, rows = small_context(0), torch.arange(0, NODES, 7)
    torch.testing.assert_close(columns(name, context, rows=rows), columns(name, context)[rows])


def test_weighted_counts_and_walks():
    context = small_context(2, undirected=False, weighted=True)
    data, given = KnownLabels(Batch(context)), context.graph.adjacency.to_dense().fill_diagonal_(0)
    edges = given.maximum(given.T)
    edges /= edges.amax(1)[edges.amax(1) > 0].quantile(0.5, interpolation="higher")
    edges = torch.where(edges > 1, 1 + edges.log(), edges)
    step = edges / edges.sum(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(data.votes(), edges @ data.labels.filled())
    expected = log_share((step @ step).fill_diagonal_(0) @ data.labels.filled())
    torch.testing.assert_close(columns("two_hops", context)[:, 0], expected, rtol=0, atol=1e-3)


def test_counts_and_walks_follow_the_edges_both_ways():
    context = small_context(1, undirected=False)
    graph = networkx.Graph(context.graph.edge_index.T.tolist())
    graph.remove_edges_from(list(networkx.selfloop_edges(graph)))
    counts, walks = torch.zeros(2, NODES, CLASSES + 1)  # unknown labels go to the last column
    for node in graph:
        for near in graph[node]:
            counts[node, context.known[near]] += 1
            for far in set(graph[near]) - {node}:
                walks[node, context.known[far]] += 1 / (len(graph[node]) * len(graph[near]))
    counts, walks = counts[:, :-1], walks[:, :-1]
    torch.testing.assert_close(columns("neighbours", context)[:, 0], counts.log1p())
    shares = walks / (walks.sum(1, keepdim=True) + 0.02)
    torch.testing.assert_close(columns("two_hops", context)[:, 0], (shares + 0.02).log(), rtol=0, atol=1e-4)


def test_ridge_is_a_regression_refitted_without_the_row(monkeypatch):
    monkeypatch.setattr(blocks, "block_size", lambda _: 16)
    context = small_context(2, sparse=False)
    design = torch.cat([context.graph.features, torch.ones(NODES, 1)], dim=1).repeat(1, 3)
    basis = ridge.Basis("thrice", blocks.Rowwise(torch.Tensor.double, design), 0.5 * torch.eye(213))
    model = ridge.regression(KnownLabels(Batch(context)), basis)
    ours = ridge.left_out(basis, model, context.known).filled()
    for node in range(10):
        others = hidden(context.known, node) >= 0
        model = Ridge(0.5, fit_intercept=False).fit(design[others], torch.eye(CLASSES)[context.known[others]])
        fit = torch.tensor(model.predict(design[[node]])[0]).float()
        expected = (torch.nn.functional.softplus(fit, beta=20) + 0.02).log()
        torch.testing.assert_close(ours[node], expected, rtol=0, atol=1e-3)


def test_words_is_naive_bayes_refitted_without_the_row():
    context = small_context(3)
    counts, ours = embedding.balanced(context.graph).to_dense(), columns("words", context)
    for node in range(10):
        others = hidden(context.known, node) >= 0
        model = MultinomialNB(alpha=counts[counts > 0].mean().item() / 2, fit_prior=False)
        expected = model.fit(counts[others], context.known[others]).predict_log_proba(counts[[node]])[0]
        torch.testing.assert_close(ours[node, 0], torch.tensor(expected).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", ["linear", "words", "lookalikes"])
def test_the_units_of_features_do_not_matter(name, sparse):
    context = small_context(4, sparse=sparse)
    features = context.graph.features.to_dense() * torch.logspace(-6, 6, 70)
    rescaled = Context(context.graph.with_features(features), context.logits, known=context.known)
    torch.testing.assert_close(columns(name, rescaled), columns(name, context), rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", SOURCES)
def test_an_expert_input_holds_no_calibration_label(name, toy):
    def values(labels):
        return SOURCES[name].for_experts(Context(toy.graph, toy.logits, toy.train, labels))

    assert values(toy.labels).equal(values(toy.labels.index_fill(0, toy.calibration, 0)))
    model = calkit.calibrator(f"gets:inputs=[{name},logits+{name}],max_epochs=3")
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    assert model.expert_names == [name, f"logits+{name}"]
    assert model.predict_proba(toy.graph, toy.logits).argmax(1).equal(toy.logits.argmax(1))


@pytest.fixture
def large(monkeypatch):
    """Makes these graphs count as large."""
    monkeypatch.setattr(known_labels, "LARGE", 10)
    monkeypatch.setattr(known_labels, "_STRIP", 2)
    monkeypatch.setattr(embedding, "SAMPLE", 30)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", SOURCES)
def test_the_size_of_blocks_does_not_matter(name, sparse, monkeypatch):
    whole = columns(name, small_context(5, sparse=sparse))
    monkeypatch.setattr(blocks, "ENTRIES", 1)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", 7)
    torch.testing.assert_close(columns(name, small_context(5, sparse=sparse)), whole, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", ["two_hops", "linear", "lookalikes"])
def test_a_large_graph_hides_a_label_too_and_ignores_the_order_of_nodes(name, sparse, monkeypatch):
    monkeypatch.setattr(embedding, "COMPONENTS", 8)  # fewer than the sample has nodes
    context, order = small_context(6, sparse=sparse), torch.randperm(NODES, generator=torch.Generator())
    graph, before = context.graph, columns(name, context)
    for node in (context.known >= 0).nonzero()[:3, 0].tolist():
        after = columns(name, context, hidden(context.known, node))
        torch.testing.assert_close(after[node], before[node], rtol=0, atol=2e-3)
    features = (graph.features.to_dense())[order]
    graph = calkit.Graph(order.argsort()[graph.edge_index], NODES, features)
    renumbered = columns(name, Context(graph, context.logits[order], known=context.known[order]))
    torch.testing.assert_close(renumbered, before[order], rtol=0, atol=2e-3)


def test_experts_get_the_same_input_on_a_large_graph(request):
    def values():
        context = small_context(7, sparse=False)
        return SOURCES["lookalikes"].for_experts(
            Context(context.graph, context.logits, torch.arange(40), context.known)
        )

    expected = values()
    request.getfixturevalue("large")
    torch.testing.assert_close(values(), expected, rtol=0, atol=1e-4)


def test_diffusion_sums_the_walks_from_other_folds():
    context = small_context(8)
    context = Context(context.graph, torch.zeros(NODES, 9), known=torch.arange(NODES) % 10 - 1)
    data, spread = KnownLabels(Batch(context)), context.graph.normalized.to_dense()
    hops = int(math.log(20_000) / math.log(context.graph.num_edges / NODES))
    walks = sum(spread.matrix_power(steps) for steps in range(3, hops + 1))
    mass = (walks * (data.folds[:, None] != data.folds)) @ torch.eye(10)[context.known + 1][:, 1:]
    expected = (mass / (mass.sum(1, keepdim=True) + 0.02) + 0.02).log()
    torch.testing.assert_close(columns("diffusion", context)[:, 0], expected, rtol=0, atol=1e-4)
