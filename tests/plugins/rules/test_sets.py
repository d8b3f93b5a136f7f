"""Scores and thresholds against their definitions, written out in loops; and coverage over many splits."""

import math

import numpy as np
import pytest
import torch
from generated import communities
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit_plugins.rules import similar

pytestmark = pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")


@pytest.fixture(scope="module")
def data():
    return communities(0, n=400, known=0.75)


def decided(data, spec, graph=None, **more):
    graph = graph or data.graph
    rule = calkit.rule(spec, calibrator="ts").fit(graph, data.logits, data.labels, **data.nodes, **more)
    return rule, rule.apply(graph, data.logits)


def quantile(scores, coverage):
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    return sorted(scores)[rank - 1] if rank <= len(scores) else math.inf


def defined_scores(name, probs, graph, features):
    aps = np.array([[row[row >= p].sum() for p in row] for row in probs])
    ranks = np.array([[(row >= p).sum() for p in row] for row in probs])
    linked = graph.adjacency.to_dense().numpy() > np.eye(len(probs))
    around = np.array([aps[row].mean(0) if row.any() else aps[i] for i, row in enumerate(linked)])
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    cosines = unit @ unit.T - 9 * np.eye(len(unit))
    alike = np.array([np.average(aps[row.argsort()[-20:]], 0, np.sort(row)[-20:]) for row in cosines])
    return {
        "lac": 1 - probs,
        "aps": aps,
        "raps": aps + 0.01 * (ranks - 1),
        "daps": (aps + around) / 2,
        "snaps": (aps + around + alike) / 3,
    }[name]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["lac", "aps", "raps", "daps", "snaps"])
def test_each_score_gives_the_sets_of_its_definition(data, name, sparse):
    features = data.features
    if sparse:
        wide = torch.rand(400, 40, generator=torch.Generator().manual_seed(0))
        features = wide * (wide > 0.7)
    graph = data.graph.with_features(features)
    rule, decision = decided(data, f"sets:coverage=0.8,score={name},randomised=false,allow_empty=true", graph)
    scores = defined_scores(name, decision.probs.double().numpy(), graph, features.double().numpy())
    limit = quantile(scores[rule.held_out, data.labels[rule.held_out]], 0.8)
    clear = np.abs(scores - limit) > 1e-5
    assert clear.mean() > 0.99 and (decision.chosen.numpy() == (scores <= limit))[clear].all()


@pytest.mark.parametrize("rows", [5, 320, 337, 1000])
def test_the_search_in_two_steps_finds_the_largest(rows):
    table = torch.randn(rows, 50, generator=torch.Generator().manual_seed(0))
    assert all(map(torch.equal, similar._largest(table), table.T.topk(min(rows, 20))))


def test_a_large_graph_seeks_similar_nodes_in_a_sample(data, monkeypatch):
    monkeypatch.setattr(similar, "_MOST_PAIRS", 0)
    monkeypatch.setattr(similar, "_LEAST_SAMPLE", 100)
    monkeypatch.setattr(similar, "_BLOCK", 3000)
    features = data.features.index_fill(0, torch.tensor([7]), 0)
    matrix = similar.similar_nodes(data.graph.with_features(features)).to_dense()
    torch.testing.assert_close(matrix.sum(1), torch.ones(400))
    assert matrix.diagonal().nonzero().tolist() == [[7]] and (matrix.sum(0) > 0).sum() <= 101


@pytest.mark.parametrize("by", ["class", "degree", "group"])
def test_each_part_has_its_own_threshold(data, by):
    groups = ["a", "b", None, "b"] * 100
    more = {"groups": groups} if by == "group" else {}
    rule, decision = decided(data, f"sets:coverage=0.8,by={by},bands=2,allow_empty=true", **more)
    degree = data.graph.in_degree
    by_node = {"degree": (degree > degree.median()).tolist(), "group": groups}.get(by)
    parts = np.array([[by_node[i] if by_node else k for k in range(4)] for i in range(400)])
    scores, truth = -decision.probs.numpy(), (rule.held_out, data.labels[rule.held_out])
    for part in set(parts.ravel()):
        limit = quantile(scores[truth][parts[truth] == part], 0.8)
        assert (decision.chosen.numpy() == (scores <= limit))[parts == part].all()


def test_a_group_that_is_new_gets_every_class(data):
    rule = calkit.rule("sets:coverage=0.8,by=group").fit(
        None, data.logits, data.labels, **data.nodes, groups=[1, 2] * 200
    )
    chosen = rule.decide(None, data.logits, groups=["0", "2"] * 200)
    assert chosen[::2].all() and chosen[1::2].equal(rule.decide(None, data.logits, groups=[1, 2] * 200)[1::2])
    with pytest.raises(calkit.InputError, match="Pass groups="):
        rule.decide(None, data.logits)


@given(st.integers(0, 2**31), st.integers(2, 60), st.sampled_from([0.3, 0.5, 0.8, 0.9]), st.booleans())
def test_sets_are_never_empty_and_grow_with_the_coverage(seed, count, coverage, tied):
    generator = torch.Generator().manual_seed(seed)
    logits, labels = 3 * torch.randn(80, 4, generator=generator), torch.randint(4, (80,), generator=generator)
    logits = logits.sign() if tied else logits
    rules = [calkit.rule("sets:score=aps,calibrator=ts", coverage=each) for each in (coverage, 0.95)]
    small, large = (r.fit(None, logits, labels, calibration=range(count)).decide(None, logits) for r in rules)
    held = rules[0].held_out
    assert small.any(1).all() and (large >= small).all()
    assert small[held, labels[held]].sum() >= min((len(held) + 1) * coverage - 1e-9, len(held))


def test_several_labels_follow_conformal_risk_control():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(600, 5, generator=generator) - 1
    labels = logits.sigmoid().bernoulli(generator=generator).long()
    labels[::7, 0] = -1
    rule = calkit.rule("sets:coverage=0.9").fit(None, logits, labels, calibration=range(400), multilabel=True)
    decision = rule.apply(None, logits)
    own = [decision.probs[row][labels[row] == 1] for row in rule.held_out if (labels[row] == 1).any()]

    def risk(least):
        return (sum(float((probs < least).double().mean()) for probs in own) + 1) / (len(own) + 1)

    least = max(each for each in torch.cat(own).sort().values[:80] if risk(each) <= 0.1)
    assert decision.chosen.equal(decision.probs >= least) and not decision.chosen.any(1).all()


@pytest.mark.slow
def test_coverage_is_exact_on_average_with_a_calibrator_that_reads_labels():
    data, generator, found = communities(1, n=800, signal=0.8), torch.Generator().manual_seed(0), []
    for _ in range(60):
        calibration, test = torch.randperm(800, generator=generator).tensor_split([398])
        rule = calkit.rule("sets:coverage=0.9").fit(
            data.graph, data.logits, data.labels, calibration=calibration
        )
        known = data.labels.index_fill(0, test, -1)
        found.append(
            rule.apply(data.graph, data.logits, known=known).evaluate(data.labels, nodes=test)["coverage"]
        )
    assert np.mean(found) == pytest.approx(0.9, abs=3 * np.std(found) / 60**0.5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sets:score=snaps", "needs the nodes' features"),
        ("sets:score=snaps,neighbours=0.8", "at most 1"),
        ("sets:calibrator=evidenc", "Did you mean 'evidence'"),
    ],
)
def test_what_cannot_work_is_refused(data, spec, message):
    with pytest.raises(calkit.InputError, match=message):
        calkit.rule(spec).fit(data.graph.with_features(None), data.logits, data.labels, **data.nodes)
