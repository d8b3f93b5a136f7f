"""A scorer gives what a pass over the whole graph gives: for its nodes, and for one that joins it."""

import copy
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import calkit
from calkit import InputError
from calkit_plugins.sources.catalog import SOURCES
from calkit_plugins.sources.known_labels import KnownLabels, spreading
from calkit_plugins.sources.newcomers import Newcomers, keep_nodes
from calkit_plugins.sources.points import new_points

LAST = 299  # the node that is new
BY_HOPS = [
    "cagcn",
    "gats",
    "hots:homophily_epochs=2",
    "gets",
    "gets:preset=paper/cora",
    "gets:backbone=gat,layers=3,experts=[gin,mlp]",
]


def fitted(toy, spec, graph=None):
    model = calkit.calibrator(spec)
    if hasattr(model, "max_epochs"):
        model.max_epochs = 1
    model.fit(graph or toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    # A short fit stays at temperature scaling, where the graph would count for nothing.
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.module.state_dict().items():
        if name.endswith("trained"):
            tensor.fill_(1)
    for weight in model.module.parameters() if model.epochs else ():
        weight.detach().add_(0.2 * torch.randn(weight.shape, generator=generator))
    return model


def known_of(toy):
    return toy.labels.index_fill(0, toy.test, -1)


class Joining:
    """`whole` is the toy graph, and `rest` that without its last node."""

    def __init__(self, toy, sparse=False, weighted=False, directed=False, self_loops=True):
        edges = toy.edge_index[:, toy.edge_index[0] < toy.edge_index[1]].unique(dim=1)
        weights = (edges.sum(0) % 5 + 1) * 10.0 if weighted else None
        is_new = edges[1] == LAST
        back = is_new | (edges.sum(0) % 3 > 0) if directed else torch.ones_like(is_new)
        self.arguments = {"neighbours": [edges[0, is_new].tolist()]}
        if weighted:
            self.arguments["edge_weights"] = [weights[is_new].tolist()]
            weights = torch.cat([weights, weights[back]])
        edges = torch.cat([edges, edges[:, back].flip(0)], 1)
        features, old = toy.features * (toy.features > 0.5) if sparse else toy.features, edges.amax(0) < LAST
        self.arguments["features"], self.toy = features[LAST:], toy
        self.whole = calkit.Graph(edges, 300, features, weights=weights, self_loops=self_loops)
        self.rest = calkit.Graph(
            edges[:, old],
            LAST,
            features[:LAST],
            weights=weights[old] if weighted else None,
            self_loops=self_loops,
        )

    def scorer(self, method, **options):
        toy = self.toy
        return method.prepare(
            self.rest, toy.logits[:LAST], known=known_of(toy)[:LAST], train=toy.train, **options
        )

    def gap(self, model):
        ours = self.scorer(model).predict_new(self.toy.logits[LAST:], **self.arguments)
        return (ours - model.predict_proba(self.whole, self.toy.logits)[LAST]).abs().max()


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.fixture
def evidence(toy, shared):
    return shared.get("model") or shared.setdefault("model", fitted(toy, "evidence"))


@pytest.fixture
def scorer(toy, evidence, shared):
    return shared.get("scorer") or shared.setdefault("scorer", evidence.prepare(toy.graph, toy.logits))


def test_every_calibrator_looks_up_scores_a_new_node_and_is_saved(toy, spec, tmp_path):
    case = Joining(toy)
    model, nodes = fitted(toy, spec, case.whole), [7, 3, 7, 298]
    expected = model.predict(case.rest, toy.logits[:LAST], known=known_of(toy)[:LAST], train=toy.train)
    case.scorer(model).save(tmp_path / "scorer")
    new = []
    for scorer in (case.scorer(model), calkit.load(tmp_path / "scorer")):
        torch.testing.assert_close(scorer.predict_proba(nodes), expected.probs[nodes])
        torch.testing.assert_close(scorer.predict(nodes).confidence, expected.confidence[nodes])
        new.append(scorer.predict_new(toy.logits[LAST:], **case.arguments))
    assert new[0].equal(new[1])
    assert (new[0] - model.predict_proba(case.whole, toy.logits)[LAST]).abs().max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("spec", BY_HOPS)
@pytest.mark.parametrize("kind", ["sparse", "weighted", "directed"])
def test_hops_give_the_whole_graphs_result_exactly(toy, spec, kind):
    case = Joining(toy, **{kind: True}, self_loops=kind != "directed")
    assert case.gap(fitted(toy, spec, case.whole)) < 1e-5


@pytest.mark.parametrize(
    "spec",
    ["wats", "correct_smooth:preset=paper/cora", "gets:inputs=[neighbours,structure],structure=centrality"],
)
def test_methods_that_read_far_come_close(toy, spec):
    case = Joining(toy, weighted=True)
    assert case.gap(fitted(toy, spec, case.whole)) < 0.02


@pytest.mark.parametrize("kind", ["sparse", "weighted", "directed"])
def test_each_source_gives_a_new_node_its_column(toy, kind):
    case, known = Joining(toy, **{kind: True}), known_of(toy)
    context = calkit.Context(case.rest, toy.logits[:LAST], known=known[:LAST])
    context.kept = {}
    keep_nodes(before := KnownLabels(calkit.Batch(context, once=True)))
    after = KnownLabels(calkit.Batch(calkit.Context(case.whole, toy.logits, known=known)))
    neighbours, features = torch.tensor(case.arguments["neighbours"][0]), case.arguments["features"]
    weights = (
        torch.tensor(case.arguments["edge_weights"][0]) / case.rest.usual_weight
        if kind == "weighted"
        else None
    )
    features = calkit.Csr.from_dense(features) if kind == "sparse" else features
    new = calkit.NewNodes(toy.logits[LAST:], features, 0 * neighbours, neighbours, weights, context.kept)
    # One more node moves the scales of the features, the landmarks, and the folds of diffusion.
    within = {"diffusion": 0.4, "linear": 0.05, "words": 0.05, "lookalikes": 0.35, "predictions": 0.01}
    for name, source in SOURCES.items():
        list(source.tables(before))
        ours = torch.cat(list(source.at_new(Newcomers(new, new.logits.log_softmax(1)))))
        expected = torch.stack([column.filled()[LAST] for column in source.columns(after)])
        assert (ours - expected).abs().max() < within.get(name, 1e-4), name
    own, context = new_points(Newcomers(new, new.logits)).values()
    components = torch.cat([new.kept["components"], own[:, :-1] / own[:, -1] * new.kept["lifts"][0]])
    around = (spreading(case.whole) @ (spreading(case.whole) @ components))[LAST]
    assert torch.cosine_similarity(context[0, own.shape[1] : -1], around, 0) > 0.99


@given(st.lists(st.lists(st.integers(0, 299), max_size=5), min_size=1, max_size=4))
def test_a_row_depends_neither_on_the_others_nor_on_repeated_edges(toy, scorer, lists):
    rows = slice(len(lists))
    together = scorer.predict_new(toy.logits[rows], features=toy.features[rows], neighbours=lists)
    for row, neighbours in enumerate(lists):
        arguments = {"features": toy.features[[row]].numpy(), "neighbours": [set(neighbours)]}
        alone = scorer.predict_new(toy.logits[[row]].tolist(), **arguments)
        torch.testing.assert_close(alone[0].float(), together[row], rtol=0, atol=1e-5)


def test_features_may_come_in_either_storage(toy):
    case = Joining(toy, sparse=True)
    scorer, x = case.scorer(fitted(toy, "evidence", case.whole)), case.arguments["features"]
    results = [
        scorer.predict_new(toy.logits[LAST:], features=form, neighbours=[[1]])
        for form in (x, x.to_sparse(), scipy.sparse.csr_array(x.numpy()))
    ]
    assert results[0].equal(results[1]) and results[0].equal(results[2])
    for form in (0 * x, 1 + x.abs()):
        assert scorer.predict_new(toy.logits[LAST:], features=form, neighbours=[[]]).isfinite().all()


def test_a_prior_moves_old_and_new_nodes_alike(toy, evidence):
    new = {"features": toy.features[:2], "neighbours": [[4], [5, 6]]}
    for prior in ([0.7, 0.1, 0.1, 0.1], "estimate"):
        scorer, expected = (
            f(toy.graph, toy.logits, prior=prior) for f in (evidence.prepare, evidence.predict)
        )
        torch.testing.assert_close(scorer.predict_proba(), expected.probs)
        plain = scorer.under_prior(None).predict_new(toy.logits[:2], **new)
        moved = plain * expected.prior.float() / torch.tensor(evidence.fitted.class_shares[0])
        torch.testing.assert_close(scorer.predict_new(toy.logits[:2], **new), moved / moved.sum(1, True))


@pytest.mark.parametrize("spec", ["evidence", "ts"])
def test_several_labels(toy, spec):
    case, labels = Joining(toy), torch.eye(4)[toy.labels]
    model = calkit.calibrator(spec).fit(
        case.whole, toy.logits, labels, calibration=range(160), multilabel=True
    )
    scorer = model.prepare(case.rest, toy.logits[:LAST], prior=[0.1] * 4)
    expected = model.predict_proba(case.whole, toy.logits, prior=[0.1] * 4)[LAST:]
    torch.testing.assert_close(
        scorer.predict_new(toy.logits[LAST:], **case.arguments), expected, rtol=0, atol=0.01
    )


def test_nothing_that_happens_later_changes_a_scorer(toy):
    model, logits, known = fitted(toy, "evidence"), toy.logits.clone(), known_of(toy)
    scorer, new = (
        model.prepare(toy.graph, logits, known=known),
        {"neighbours": [[1, 2]], "features": toy.features[:1]},
    )
    before = scorer.predict([0, 1]).answers, scorer.predict_new(toy.logits[:1], **new)
    logits.neg_(), known.fill_(0), model.module.temperature.mul_(2), scorer.predict([0, 1]).logits.zero_()
    assert scorer.predict([0, 1]).answers.equal(before[0])
    assert scorer.predict_new(toy.logits[:1], **new).equal(before[1])


@pytest.mark.parametrize("spec", ["evidence", "gets"])
def test_threads_get_what_one_caller_gets(toy, spec):
    scorer, start = fitted(toy, spec).prepare(toy.graph, toy.logits), threading.Barrier(4)

    def score(node):
        return scorer.predict_new(toy.logits[[node]], features=toy.features[[node]], neighbours=[[node, 9]])

    with ThreadPoolExecutor(4, initializer=start.wait) as pool:
        found = list(pool.map(score, range(24)))
    assert all(score(node).equal(each) for node, each in enumerate(found))


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["evidence", "cagcn"])
def test_a_new_node_takes_no_longer_in_a_larger_graph(toy, spec):
    model, times = fitted(toy, spec), []
    for copies in (1, 40):
        edges = torch.cat([toy.edge_index + 300 * each for each in range(copies)], 1)
        graph = calkit.Graph(edges, 300 * copies, toy.features.repeat(copies, 1))
        known = torch.nn.functional.pad(known_of(toy), (0, 300 * copies - 300), value=-1)
        scorer, runs = model.prepare(graph, toy.logits.repeat(copies, 1), known=known), []
        for _ in range(15):
            start = time.thread_time()
            scorer.predict_new(toy.logits[:1], features=toy.features[:1], neighbours=[[3, 17]])
            runs.append(time.thread_time() - start)
        times.append(min(runs))
    assert times[1] < 3 * times[0]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the process's memory map")
def test_a_loaded_scorer_is_mapped_and_outlives_its_file(scorer, tmp_path):
    scorer.save(path := tmp_path / "scorer")
    loaded = calkit.load(path)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert all(any(a <= table.data_ptr() < b for a, b in ranges) for table in loaded.tables.values())
    loaded.under_prior([0.7, 0.1, 0.1, 0.1]).save(path)
    assert loaded.predict_proba().equal(scorer.predict_proba())
    assert copy.deepcopy(loaded).predict_proba().equal(scorer.predict_proba())


def test_a_damaged_file_is_refused(scorer, tmp_path):
    scorer.save(path := tmp_path / "scorer")
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["calkit"])
    tensors = load_file(path)
    save_file(
        tensors | {"scorer.scores": -tensors["scorer.scores"]},
        tmp_path / "a",
        {"calkit": json.dumps(manifest)},
    )
    manifest["scorer"]["nodes"] += 1
    save_file(tensors, tmp_path / "b", {"calkit": json.dumps(manifest)})
    for name in "ab":
        with pytest.raises(InputError, match="damaged"):
            calkit.load(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"neighbours": [[300]]}, "node 300.*300 nodes"),
        ({"neighbours": [[-1]]}, "node -1"),
        ({"neighbours": [[1.5]]}, "whole numbers"),
        ({"neighbours": [[True]]}, "flat list"),
        ({"neighbours": [["a"]]}, "numbers"),
        ({"neighbours": [3]}, "a list for each new node"),
        ({"neighbours": [[3], [4]]}, "a list for each new node"),
        ({"neighbours": None}, "a list for each new node"),
        ({"features": None}, "features="),
        ({"features": np.ones((1, 9))}, r"\[1, 9\].*\[1, 10\]"),
        ({"features": np.full((1, 10), np.nan)}, "NaN"),
        ({"logits": [[0.0, 1, 2]]}, "4 classes"),
        ({"logits": [0.0, 1, 2, 3]}, "one row"),
        ({"logits": [[0.0, 1, 2, np.inf]]}, "infinity"),
        ({"edge_weights": [[1, 2]]}, "a number for each"),
        ({"edge_weights": [[-1]]}, "not negative"),
    ],
)
def test_bad_new_nodes_are_named(toy, scorer, change, message):
    with pytest.raises(InputError, match=message):
        scorer.predict_new(
            **{"logits": toy.logits[:1], "features": toy.features[:1], "neighbours": [[3]]} | change
        )


def test_nodes_may_be_a_mask_but_not_missing(scorer):
    assert scorer.predict_proba(torch.arange(300) < 2).equal(scorer.predict_proba([0, 1]))
    assert scorer.predict_proba([]).shape == (0, 4) and scorer.predict_proba(5).shape == (1, 4)
    with pytest.raises(InputError, match="node -1"):
        scorer.predict_proba([-1])


def test_what_a_scorer_cannot_do_is_refused(toy):
    case, new = Joining(toy, weighted=True), {"features": toy.features[:1], "neighbours": [[3]]}
    with pytest.raises(InputError, match="edge_weights="):
        case.scorer(fitted(toy, "evidence", case.whole)).predict_new(toy.logits[:1], **new)
    typed = calkit.Graph.from_relations({("a", "to", "b"): toy.edge_index}, "a", {"a": 300})
    model = fitted(toy, "evidence", typed)
    scorer = model.prepare(typed, toy.logits)
    assert scorer.predict_proba().equal(model.predict_proba(typed, toy.logits))
    with pytest.raises(InputError, match="several types"):
        scorer.predict_new(toy.logits[:1], **new)
    pairs = toy.edge_index[:, :300]
    links = calkit.calibrator("ts").fit(toy.graph, toy.logits, toy.labels, calibration=range(99), pairs=pairs)
    with pytest.raises(InputError, match="pairs="):
        links.prepare(toy.graph, toy.logits)


def test_an_outside_plugin_says_how_far_it_reads(toy):
    class Mean(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch.graph.averaging @ batch.context.logits)

    class Outside(calkit.NodeTemperature):
        def network(self, shapes):
            return Mean(shapes.classes, 1)

    case = Joining(toy)
    model = Outside(max_epochs=1).fit(case.whole, toy.logits, toy.labels, calibration=toy.calibration)
    model.module.scale.trained.fill_(1)
    with pytest.raises(InputError, match="hops"):
        case.gap(model)
    Outside.hops = 1
    assert case.gap(model) < 1e-6


@pytest.mark.parametrize(
    "spec",
    [
        "sets",
        "sets:score=aps,by=class",
        "sets:score=daps",
        "sets:by=degree",
        "abstain:max_error=0.3",
        "flag:recall=0.7",
    ],
)
def test_rules_decide_as_on_the_whole_graph(toy, spec, tmp_path):
    rule = calkit.rule(spec, calibrator="ts")
    rule.fit(toy.graph, toy.logits, toy.labels, calibration=range(60, 260), train=toy.train)
    rule.prepare(toy.graph, toy.logits).save(tmp_path / "scorer")
    scorer, expected = calkit.load(tmp_path / "scorer"), rule.decide(toy.graph, toy.logits)
    assert scorer.decide([5, 2]).equal(expected[[5, 2]]) and expected.any() and not expected.all()
    # With a temperature, a new node with the logits and the neighbours of an old one is decided like it.
    sources, targets = toy.graph.edge_index
    neighbours = [sources[(targets == node) & (sources != node)] for node in range(40)]
    assert scorer.decide_new(toy.logits[:40], neighbours=neighbours).equal(expected[:40])


def test_a_rule_keeps_its_held_out_labels_from_the_scorer_and_takes_groups(toy):
    groups, known = np.array(["a", "b"] * 150), toy.labels.index_fill(0, torch.arange(260, 300), -1)
    rule = calkit.rule("sets:by=group,coverage=0.8")
    rule.fit(toy.graph, toy.logits, toy.labels, calibration=range(60, 260), train=toy.train, groups=groups)
    scorer = rule.prepare(toy.graph, toy.logits, known=known)
    assert (scorer.tables["graph.known"][rule.held_out] == -1).all()
    assert scorer.predict_proba().equal(rule.predict(toy.graph, toy.logits).probs)
    new = {"features": toy.features[:2], "neighbours": [[3], [4]]}
    chosen = scorer.decide_new(toy.logits[:2], groups=["b", "unseen"], **new)
    assert not chosen[0].all() and chosen[1].all()
    with pytest.raises(InputError, match="groups="):
        scorer.decide_new(toy.logits[:2], **new)


def test_a_rule_that_reads_the_whole_graph_only_looks_up(toy):
    rule = calkit.rule("sets:score=snaps", calibrator="ts").fit(
        toy.graph, toy.logits, toy.labels, calibration=range(200)
    )
    scorer = rule.prepare(toy.graph, toy.logits)
    assert scorer.decide().equal(rule.decide(toy.graph, toy.logits))
    with pytest.raises(InputError, match="cannot decide on new nodes"):
        scorer.decide_new(toy.logits[:1], neighbours=[[3]])
