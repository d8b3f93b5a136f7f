"""The held-out nodes' labels never reach the calibrator, and thresholds follow the graph."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from generated import communities
from safetensors import safe_open

import calkit
from calkit import CalibrationWarning, InputError


@pytest.fixture(scope="module")
def data():
    return communities(0, n=1500, known=0.6)


def fit(data, spec="sets:coverage=0.96", **changes):
    arguments = {"graph": data.graph, "logits": data.logits, "labels": data.labels, **data.nodes}
    return calkit.rule(spec).fit(**arguments | changes)


@pytest.fixture(scope="module")
def rule(data):
    return fit(data)


@pytest.fixture
def loaded(rule, tmp_path):
    rule.save(tmp_path / "rule.safetensors")
    return calkit.load(tmp_path / "rule.safetensors")


def changed(data):
    return calkit.Graph(data.edge_index[:, 600:], len(data.labels), data.features, undirected=True)


def test_the_calibrator_is_the_one_fitted_without_the_held_out_nodes(data, rule):
    calibration = data.nodes["calibration"]
    rest = calibration[~torch.isin(calibration, rule.held_out)]
    assert len(rule.held_out) == len(rest) == len(calibration) // 2
    plain = calkit.calibrator("evidence").fit(
        data.graph, data.logits, data.labels, calibration=rest, train=data.nodes["train"]
    )
    expected = plain.predict_proba(data.graph, data.logits)
    assert rule.calibrator.predict_proba(data.graph, data.logits).equal(expected)
    assert rule.apply(data.graph, data.logits, known=data.known).probs.equal(expected)


def test_named_nodes_are_held_out_and_leave_the_calibration_nodes_to_the_calibrator(data):
    rule = fit(data, held_out=data.test[:200])
    assert rule.held_out.equal(data.test[:200])
    assert rule.calibrator.fitted.known.equal(data.known)
    with pytest.raises(InputError, match="fitted on 3 of the held_out"):
        fit(data, held_out=data.nodes["train"][:3])
    with pytest.raises(InputError, match="none is left"):
        fit(data, held_out=data.nodes["calibration"])


def test_copies_are_held_out_together_and_count_once(data):
    features, logits, labels = data.features.clone(), data.logits.clone(), data.labels.clone()
    rows = data.nodes["calibration"]
    originals = torch.cat([data.nodes["train"][:50], rows[:125]])
    for table in features, logits, labels:
        table[rows[125:]] = table[originals]
    rule = fit(data, graph=data.graph.with_features(features), logits=logits, labels=labels)
    seen = rule.calibrator.fitted.known >= 0
    held = features[rule.held_out]
    assert len(held.unique(dim=0)) == len(held) == 125 // 2
    assert torch.cdist(held, features[seen]).min() > 0.01


def test_a_file_holds_no_labels_unless_asked(data, rule, loaded, tmp_path):
    with safe_open(tmp_path / "rule.safetensors", "pt") as file:
        assert not {"known", "rule.labels"} & set(file.keys())
    expected = rule.decide(data.graph, data.logits)
    with pytest.raises(InputError, match="known="):
        loaded.decide(data.graph, data.logits)
    for known in data.known, data.known.index_fill(0, rule.held_out, -1):
        assert loaded.decide(data.graph, data.logits, known=known).equal(expected)
    assert loaded.options == rule.options and loaded.certificate.summary == rule.certificate.summary
    rule.save(tmp_path / "whole.safetensors", embed_labels=True)
    whole = calkit.load(tmp_path / "whole.safetensors")
    assert whole.decide(data.graph, data.logits).equal(expected)
    assert whole.decide(data.graph, data.logits / 2).equal(rule.decide(data.graph, data.logits / 2))


def test_copies_and_pickles_decide_alike(data, rule):
    for twin in copy.deepcopy(rule), pickle.loads(pickle.dumps(rule)):
        assert twin.decide(data.graph, data.logits).equal(rule.decide(data.graph, data.logits))


def held_coverage(rule, decision, data):
    return decision.evaluate(data.labels, nodes=rule.held_out)["coverage"] * len(rule.held_out)


def test_a_changed_graph_gets_a_new_threshold(data, loaded):
    before = loaded.certificate.thresholds["score"].clone()
    decision = loaded.apply(changed(data), data.logits, known=data.known)
    assert decision.certificate.thresholds["score"] != before == loaded.certificate.thresholds["score"]
    assert held_coverage(loaded, decision, data) == pytest.approx(145)  # ceil(151 * 0.96)
    hidden = data.known.index_fill(0, loaded.held_out, -1)
    assert decision.probs.equal(loaded.calibrator.predict_proba(changed(data), data.logits, known=hidden))
    with pytest.raises(InputError, match=r"not the graph.*150 held-out"):
        loaded.decide(changed(data), data.logits, known=hidden)


def test_changed_logits_or_labels_get_a_new_threshold(data, rule, loaded):
    noisy = data.logits + torch.randn(data.logits.shape, generator=torch.Generator().manual_seed(0))
    assert held_coverage(rule, rule.apply(data.graph, noisy), data) == pytest.approx(145)
    assert held_coverage(rule, rule.apply(data.graph, data.logits, known=data.labels), data) == pytest.approx(
        145
    )
    with pytest.raises(InputError, match="predictions have changed"):
        loaded.decide(data.graph, noisy, known=data.known.index_fill(0, rule.held_out, -1))


def test_changed_features_get_a_new_threshold_although_the_probabilities_stay(data):
    rule = fit(data, "sets:coverage=0.96,score=snaps,calibrator=ts")
    graph = data.graph.with_features(data.features.flip(0))
    assert held_coverage(rule, rule.apply(graph, data.logits, known=data.known), data) == pytest.approx(145)
    with pytest.raises(InputError, match="not the graph"):
        rule.decide(graph, data.logits)


def test_renumbered_nodes_are_not_taken_for_the_held_out_ones(data, rule):
    order = torch.randperm(len(data.labels), generator=torch.Generator().manual_seed(0))
    place = order.argsort()
    graph = calkit.Graph(place[data.edge_index], len(order), data.features[order], undirected=True)
    with pytest.raises(InputError, match="held_out="):
        rule.decide(graph, data.logits[order], known=data.labels[order])
    chosen = rule.decide(graph, data.logits[order], known=data.known[order], held_out=place[rule.held_out])
    assert (chosen != rule.decide(data.graph, data.logits)[order]).float().mean() < 0.002


def test_fresh_held_out_nodes_must_be_labelled_and_unseen(data, rule):
    fresh = data.test[:100]
    for known, nodes, message in [
        (None, fresh, "need their labels"),
        (data.known, fresh, "has no label"),
        (data.known, data.nodes["calibration"], "was fitted on 150"),
    ]:
        with pytest.raises(InputError, match=message):
            rule.decide(data.graph, data.logits, known=known, held_out=nodes)


def test_without_a_graph_each_row_is_decided_alone(data):
    rule = fit(data, "sets:score=aps,calibrator=ts", graph=None)
    whole = rule.decide(None, data.logits)
    assert all(rule.decide(None, data.logits[row : row + 1]).equal(whole[row : row + 1]) for row in range(30))


def test_weights_make_the_promise_hold_where_they_describe():
    """Nine in ten negatives were dropped, so the labelled nodes flatter every threshold."""
    generator = torch.Generator().manual_seed(0)
    log_odds = 2.5 * torch.randn(200_000, generator=generator) - 4
    labels = log_odds.sigmoid().bernoulli(generator=generator).long()
    kept = (labels == 1) | (torch.rand(len(labels), generator=generator) < 0.1)
    weights = torch.where(labels == 1, 1, 10)

    def outcome(spec, weights):
        rule = calkit.rule(spec).fit(None, log_odds, labels, calibration=kept, weights=weights)
        return rule, rule.apply(None, log_odds)

    assert outcome("flag:precision=0.6", None)[1].evaluate(labels)["precision"] < 0.3
    decision = outcome("flag:precision=0.6", weights)[1]
    assert 0.59 < decision.evaluate(labels)["precision"] < 0.7
    assert float(decision.probs[:, 1].mean() / labels.float().mean()) == pytest.approx(1, rel=0.05)
    assert len(outcome("flag:recall=0.9", weights)[0].held_out) == int(kept.sum()) // 2


def test_a_prior_is_refused_unless_the_promise_is_by_class(data, rule):
    prior = [0.7, 0.1, 0.1, 0.1]
    with pytest.raises(InputError, match="takes no prior"):
        rule.decide(data.graph, data.logits, prior=prior)
    by_class = fit(data, "sets:coverage=0.8,by=class,calibrator=ts")
    plain, moved = (by_class.apply(data.graph, data.logits, prior=each) for each in (None, prior))
    assert moved.chosen.equal(plain.chosen) and (moved.probs[:, 0] > plain.probs[:, 0]).all()


def test_pandas_objects_are_joined_by_index(data):
    names = [f"n{row}" for row in range(len(data.labels))]
    logits, labels = pd.DataFrame(data.logits.numpy(), names), pd.Series(data.labels.numpy(), names)[::-1]
    rule = fit(data, "sets:calibrator=ts", logits=logits, labels=labels, held_out=logits.index[-200:])
    plain = fit(data, "sets:calibrator=ts", held_out=data.test[-200:])
    scores = plain.apply(data.graph, data.logits).evaluate(data.labels)
    assert rule.apply(data.graph, logits).evaluate(labels) == scores


def test_a_failed_fit_leaves_no_stale_thresholds(data):
    rule = fit(data, "sets:score=daps,calibrator=ts")
    with pytest.raises(InputError, match="need a graph"):
        rule.fit(None, data.logits, data.labels, **data.nodes)
    with pytest.raises(InputError, match="not fitted"):
        rule.decide(data.graph, data.logits)


def test_too_few_labels_are_a_result_that_can_be_saved(data, tmp_path):
    with pytest.warns(CalibrationWarning, match="cannot certify 99.9% coverage"):
        fit(data, "sets:coverage=0.999,calibrator=ts").save(tmp_path / "rule.safetensors")
    rule = calkit.load(tmp_path / "rule.safetensors")
    assert (rule.certificate.certified, rule.certificate.needed) == (False, 999)
    assert rule.decide(data.graph, data.logits).all()
