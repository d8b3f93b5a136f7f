"""Rows that are pairs of nodes, through calibrators, rules, scores and files."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from generated import communities
from generated import fit as fit_nodes
from links import fit, ring, with_edges

import calkit
from calkit import InputError


def probs_of(model, data, graph=None, rows=slice(None), **options):
    return model.predict_proba(graph or data.graph, data.scores[rows], pairs=data.pairs[:, rows], **options)


def nll(data, probs):
    return calkit.evaluate(data.labels, probs=probs, nodes=data.test)["nll"]


@pytest.mark.parametrize("spec", ["ts", "vs", "isotonic", "beta"])
def test_calibrators_that_need_no_graph_work_as_they_are(spec):
    data = ring()
    plain = calkit.calibrator(spec).fit(None, data.scores, data.labels, calibration=data.calibration)
    assert torch.equal(probs_of(fit(spec, data), data), plain.predict_proba(None, data.scores))


@pytest.mark.parametrize("negatives", ["random", "hard"])
def test_evidence_beats_platt_scaling(negatives):
    data = ring(0, negatives)
    platt, evidence = (nll(data, probs_of(fit(spec, data), data)) for spec in ("vs", "evidence"))
    assert evidence < (0.4 if negatives == "random" else 0.98) * platt


@pytest.mark.slow
def test_evidence_beats_platt_scaling_for_a_gcn_on_cora(data_dir):
    data = calkit.data.split_edges(calkit.data.load_dataset(data_dir / "cora.npz").graph)
    _, calibration, test = data.partition
    network = calkit.classifiers.fit_links(
        "gcn", data.graph, data.pairs[:, calibration], data.labels[calibration]
    )
    data = SimpleNamespace(
        scores=network(data.graph, data.pairs), calibration=calibration, test=test, **vars(data)
    )
    platt, evidence = (nll(data, probs_of(fit(spec, data), data)) for spec in ("vs", "evidence"))
    assert evidence < 0.8 * platt < 0.35


def test_evidence_costs_next_to_nothing_where_the_graph_says_nothing():
    data = ring()
    other = calkit.Graph(torch.randint(1500, (2, 9000), generator=torch.Generator().manual_seed(0)), 1500)
    platt, evidence = (
        nll(data, probs_of(fit(spec, data, other), data, other)) for spec in ("vs", "evidence")
    )
    assert evidence < 1.01 * platt


@pytest.mark.parametrize("negatives", ["random", "hard"])
def test_the_calibration_pairs_edges_change_no_fit_and_no_check(negatives):
    data = ring(0, negatives)
    graphs = data.graph, with_edges(data, data.calibration)
    assert torch.equal(*(probs_of(fit("evidence", data, graph), data) for graph in graphs))
    rows = {"calibration": data.calibration, "pairs": data.pairs}
    first, second = (calkit.cross_validate("evidence", g, data.scores, data.labels, **rows) for g in graphs)
    assert first == second


def test_a_pair_gets_the_same_with_and_without_its_edge_in_any_batch_and_either_way_round():
    data = ring()
    expected = probs_of(model := fit("evidence", data), data)
    for row in data.test[:10, None]:
        for edge in data.pairs[:, row], data.pairs[:, row].flip(0):
            graph = calkit.Graph(torch.cat([data.graph.edge_index, edge], 1), features=data.graph.features)
            torch.testing.assert_close(probs_of(model, data, graph, row), expected[row])
    torch.testing.assert_close(
        model.predict_proba(data.graph, data.scores, pairs=data.pairs.flip(0)), expected
    )


def weighted(data, weights, more_edges, more_weights):
    edges = torch.cat([data.graph.edge_index, more_edges], 1)
    weights = torch.cat([weights, torch.as_tensor(more_weights).expand(more_edges.shape[1])])
    return calkit.Graph(edges, features=data.graph.features, weights=weights, undirected=True)


def test_faint_edges_cost_next_to_nothing():
    data, draws = ring(), torch.Generator().manual_seed(0)
    ones, noise = torch.ones(data.graph.num_edges), torch.randint(1500, (2, 70_000), generator=draws)
    graphs = data.graph, weighted(data, ones, noise, 1e-4), weighted(data, ones, noise, 1.0)
    plain, faint, heavy = (nll(data, probs_of(fit("evidence", data, g), data, g)) for g in graphs)
    assert faint < 1.05 * plain and heavy > 2 * plain


def test_own_edges_count_for_nothing_whatever_they_weigh_and_units_do_not_matter():
    data = ring()
    weights = torch.rand(data.graph.num_edges, generator=torch.Generator().manual_seed(0)) + 0.1
    graph = weighted(data, weights, data.pairs[:, :0], 1.0)
    expected = probs_of(model := fit("evidence", data, graph), data, graph)
    left_in = weighted(data, weights, data.pairs[:, data.calibration], 50.0)
    assert left_in.usual_weight > 1.01 * graph.usual_weight
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    close(probs_of(fit("evidence", data, left_in), data, graph), expected)
    close(probs_of(model, data, weighted(data, 1000 * weights, data.pairs[:, :0], 1.0)), expected)
    for row in data.test[:6, None]:
        close(probs_of(model, data, weighted(data, weights, data.pairs[:, row], 50.0), row), expected[row])


def test_paths_run_through_nodes_of_other_types():
    """People who share a club tend to know each other."""
    draws = torch.Generator().manual_seed(0)
    clubs, pairs = torch.randint(3, (300,), generator=draws), torch.randint(300, (2, 600), generator=draws)
    members = {("person", "in", "club"): torch.stack([torch.arange(300), clubs])}
    graph, labels = calkit.Graph.from_relations(members, "person"), clubs[pairs[0]] == clubs[pairs[1]]
    scores = labels + torch.randn(600, generator=draws)
    model = calkit.calibrator("evidence").fit(graph, scores, labels, calibration=range(300), pairs=pairs)
    assert calkit.evaluate(labels, probs=model.predict_proba(graph, scores, pairs=pairs))["nll"] < 0.05


def test_a_few_busy_nodes_do_not_pass_for_a_law():
    """Each node has its own share of positives, which the graph cannot tell."""
    graph, draws = ring().graph, torch.Generator().manual_seed(0)
    busy = torch.randperm(1500, generator=draws)[:112]
    first = torch.cat([busy[:12].repeat(200), busy[12:].repeat(20)])
    pairs = torch.stack([first, torch.randint(1500, first.shape, generator=draws)])
    scores = torch.randn(len(first), generator=draws)
    labels = torch.bernoulli(
        (scores + 2 * torch.randn(1500, generator=draws)[first]).sigmoid(), generator=draws
    )
    losses = []
    for spec in "vs", "evidence":
        model = calkit.calibrator(spec).fit(graph, scores, labels, calibration=range(2400), pairs=pairs)
        probs = model.predict_proba(graph, scores, pairs=pairs)
        losses.append(calkit.evaluate(labels, probs=probs, nodes=range(2400, len(first)))["nll"])
    assert losses[1] < 1.005 * losses[0]


def test_a_bipartite_graph_with_popular_items():
    draws = torch.Generator().manual_seed(0)
    users = torch.randint(1000, (8000,), generator=draws)
    items = 1000 + users % 5 + 5 * (40 * torch.rand(8000, generator=draws) ** 3).long()
    data = calkit.data.split_edges(calkit.Graph(torch.stack([users, items])), "hard")
    scores, (_, calibration, test) = (
        data.labels + torch.randn(len(data.labels), generator=draws),
        data.partition,
    )
    data = SimpleNamespace(scores=scores, calibration=calibration, test=test, **vars(data))
    platt, evidence = (nll(data, probs_of(fit(spec, data), data)) for spec in ("vs", "evidence"))
    assert evidence < 0.7 * platt


def test_pairs_that_make_up_the_graph_do_not_empty_it():
    data = ring()
    edges = data.graph.edge_index[:, data.graph.edge_index[0] < data.graph.edge_index[1]]
    pairs = torch.cat(
        [edges, torch.randint(1500, edges.shape, generator=torch.Generator().manual_seed(0))], 1
    )
    labels, graph = torch.arange(pairs.shape[1]) < edges.shape[1], data.graph.with_features(None)
    model = calkit.calibrator("evidence")
    with pytest.warns(calkit.CalibrationWarning, match="chance"):
        scores = -0.1 * labels + torch.randn(len(labels), generator=torch.Generator().manual_seed(0))
        model.fit(graph, scores, labels, calibration=torch.arange(len(labels)), pairs=pairs)
    assert nll(data, model.predict_proba(graph, 0 * data.scores, pairs=data.pairs)) < 0.2


def test_the_verdict_states_the_base_rate_and_a_prior_moves_it():
    data = ring()
    rows = {"calibration": data.calibration, "pairs": data.pairs}
    check = calkit.cross_validate("evidence", data.graph, data.scores, data.labels, **rows)
    assert (check["verdict"], check["base_rate"]) == ("helped", 0.5)
    assert "held-out pairs" in check["summary"] and "base rate of 50%" in check["summary"]
    assert (check["used"], check["lacked"]) == (["logits", "edges", "features"], [])
    model = fit("evidence", data)
    plain, moved = (probs_of(model, data, prior=prior).log().diff() for prior in (None, [0.999, 0.001]))
    torch.testing.assert_close(plain - moved, torch.tensor(999.0).log().expand_as(plain))
    weighted = calkit.cross_validate(
        "vs", None, data.scores, data.labels, weights=9 - 8 * data.labels, **rows
    )
    assert weighted["base_rate"] == pytest.approx(0.1)


@pytest.mark.parametrize("kind", ["classes", "many classes", "labels"])
def test_several_columns(kind):
    data, draws = ring(), torch.Generator().manual_seed(0)
    columns = 12 if kind == "many classes" else 3
    labels = data.labels * torch.randint(1, columns, data.labels.shape, generator=draws)
    table = torch.eye(columns)[labels]
    scores, multilabel = table + torch.randn(table.shape, generator=draws), kind == "labels"
    labels, losses = table if multilabel else labels, []
    for graph in None, data.graph:
        model = calkit.calibrator("evidence")
        model.fit(
            graph, scores, labels, calibration=data.calibration, pairs=data.pairs, multilabel=multilabel
        )
        probs = model.predict_proba(graph, scores, pairs=data.pairs)
        losses.append(calkit.evaluate(labels, probs=probs, nodes=data.test, multilabel=multilabel)["nll"])
    assert losses[1] < 0.8 * losses[0]


def test_predictions_can_be_kept():
    data = ring()
    probs = probs_of(fit("evidence:rerank=false", data), data)
    assert torch.equal(probs.argmax(1), (data.scores > 0).long())


def test_saving_and_back_ends(tmp_path):
    data = ring()
    (model := fit("evidence", data)).save(path := tmp_path / "links.safetensors")
    assert torch.equal(probs_of(calkit.load(path), data), probs_of(model, data))
    with calkit.use_backend("portable"):
        portable = probs_of(fit("evidence", data), data)
    torch.testing.assert_close(portable, probs_of(model, data), atol=1e-3, rtol=0)


def test_rules_keep_their_promise_on_new_pairs(tmp_path):
    data = ring()
    new = data.graph, data.scores[data.test]
    pairs, labels = data.pairs[:, data.test], data.labels[data.test]
    rule = fit("sets:coverage=0.9", data, make=calkit.rule)
    chosen = rule.decide(*new, pairs=pairs)
    assert chosen.gather(1, labels[:, None]).float().mean() > 0.86
    rule.save(path := tmp_path / "rule.safetensors")
    assert torch.equal(calkit.load(path).decide(*new, pairs=pairs), chosen)
    left_in = fit("sets:coverage=0.9", data, with_edges(data, data.calibration), make=calkit.rule)
    assert torch.equal(left_in.decide(*new, pairs=pairs), chosen)
    flags = fit("flag:recall=0.9", data, make=calkit.rule).decide(*new, pairs=pairs, prior=[0.99, 0.01])
    assert flags[labels == 1].float().mean() > 0.88 > 0.1 > flags[labels == 0].float().mean()


def test_scores_by_degree_do_not_count_the_own_edge():
    path = calkit.Graph([[0, 1, 2, 2], [1, 2, 3, 4]], undirected=True)
    pairs, labels, probs = [[0, 1, 1, 2], [1, 2, 3, 1]], [1, 0, 0, 1], [0.9, 0.4, 0.2, 0.6]
    # Without their own edges, the lesser ends have 0, 1, 1 and 1 neighbours.
    nodes = calkit.Graph([[0, 0, 0], [1, 2, 3]])
    assert calkit.evaluate(labels, probs=probs, graph=path, pairs=pairs) == calkit.evaluate(
        labels, probs=probs, graph=nodes
    )


def test_bad_input_names_its_cause():
    data = ring()
    model, nodes = fit("evidence", data), communities(0, n=300, shares=(0.5, 0.5))
    on_nodes = fit_nodes("evidence", nodes)
    cases = {
        "Transpose": lambda: fit("ts", data, pairs=data.pairs.T),
        "There are 5 pairs": lambda: fit("ts", data, pairs=data.pairs[:, :5]),
        "there are 1500 nodes": lambda: fit("ts", data, pairs=data.pairs + 1000),
        "pass pairs=": lambda: fit("ts", data, pairs=None),
        "cannot calibrate a pair task": lambda: fit("gets", data),
        "needs both here too": lambda: model.predict(None, data.scores, pairs=data.pairs),
        "fitted with 2 features": lambda: probs_of(model, data, data.graph.with_features(None)),
        "fitted on nodes": lambda: on_nodes.predict(nodes.graph, [0.5], pairs=[[0], [1]]),
    }
    for message, case in cases.items():
        with pytest.raises(InputError, match=message):
            case()
