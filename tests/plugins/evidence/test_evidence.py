"""What `evidence` promises."""

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

import calkit
from calkit.classifiers import train_classifier
from calkit.data import load_dataset, random_split
from calkit.data.splits import published_split
from calkit_plugins.evidence.keep_predictions import keep_answers
from calkit_plugins.evidence.refinement import Refinement
from calkit_plugins.evidence.stacking import Group, Targets, stack

KEEPING = "evidence:rerank=false"


def fitted(toy, spec="evidence", **changes):
    given = vars(toy) | changes
    nodes = {"calibration": given["calibration"], "train": given["train"]}
    return calkit.calibrator(spec).fit(given["graph"], given["logits"], given["labels"], **nodes)


def known_of(toy):
    return toy.labels.index_fill(0, toy.test, -1)


def scores(toy, spec, **changes):
    given = vars(toy) | changes
    probs = fitted(toy, spec, **changes).predict_proba(given["graph"], given["logits"])
    return calkit.evaluate(given["labels"], probs=probs, nodes=given["test"])


def nll_ratio(toy, spec="evidence", **changes):
    return scores(toy, spec, **changes)["nll"] / scores(toy, "ts", **changes)["nll"]


def noise_problem(seed, classes=4, calibration=100, nodes=1500):
    """Calibrated logits, on a graph whose edges and features say nothing."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(nodes, classes, generator=generator)
    edges, features = (
        torch.randint(nodes, (2, 3 * nodes), generator=generator),
        torch.randn(nodes, 8, generator=generator),
    )
    train, held, test = torch.arange(nodes).tensor_split([200, 200 + calibration])
    return {
        "graph": calkit.Graph(edges, nodes, features, undirected=True),
        "logits": logits,
        "labels": logits.softmax(1).multinomial(1, generator=generator)[:, 0],
        **{"train": train, "calibration": held, "test": test},
    }


def test_it_beats_temperature_scaling_and_keeps_predictions_if_asked(toy):
    assert fitted(toy, KEEPING).predict_proba(toy.graph, toy.logits).argmax(1).equal(toy.logits.argmax(1))
    assert nll_ratio(toy) < nll_ratio(toy, KEEPING) < 0.8
    assert scores(toy, "evidence")["accuracy"] > scores(toy, "ts")["accuracy"] + 0.1
    result = fitted(toy).predict(toy.graph, toy.logits)
    assert result.changed.equal(result.probs.argmax(1) != toy.logits.argmax(1))


def test_confidence_is_the_posterior_of_the_classifiers_answer(toy):
    answers, reranking = toy.logits.argmax(1), fitted(toy)
    expected = reranking.predict_proba(toy.graph, toy.logits)[torch.arange(300), answers]
    for model in (fitted(toy, KEEPING), reranking):
        torch.testing.assert_close(model.predict(toy.graph, toy.logits).confidence, expected)
    wrong = answers != toy.labels
    assert expected[wrong].median() < 0.1 and expected[~wrong].median() > 0.9


@pytest.mark.parametrize("spec", ["evidence", KEEPING])
def test_no_node_sees_its_own_label_or_a_test_label(spec, toy):
    model, known = fitted(toy, spec), known_of(toy)
    probs = model.predict_proba(toy.graph, toy.logits)
    scrambled = fitted(toy, spec, labels=toy.labels.index_fill(0, toy.test, 0))
    assert scrambled.predict_proba(toy.graph, toy.logits).equal(probs)
    for node in (toy.train[0], toy.calibration[0], toy.test[0]):
        changed = known.index_fill(0, node, (toy.labels[node] + 1) % 4)
        after = model.predict_proba(toy.graph, toy.logits, known=changed)
        torch.testing.assert_close(after[node], probs[node], rtol=0, atol=1e-4)
        assert (after - probs).abs().max() > 1e-2


def test_leaving_a_label_out_does_not_reveal_it(toy):
    """With equal classes and equal features, a row's class is the one that the other labels have least of."""
    labels = torch.arange(300) % 20
    graph = calkit.Graph(torch.empty(2, 0, dtype=torch.int64), 300, torch.ones(300, 3))
    logits = 0.01 * torch.randn(300, 20, generator=torch.Generator().manual_seed(0))
    with pytest.warns(calkit.CalibrationWarning, match="chance"):
        model = calkit.calibrator("evidence").fit(graph, logits, labels, calibration=range(60))
    assert cross_entropy(model.predict(graph, logits).logits[:60], labels[:60]) > 0.99 * np.log(20)


def test_it_uses_edges_between_unlike_classes(toy):
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(300, (2, 12_000), generator=generator)
    graph = calkit.Graph(pairs[:, toy.labels[pairs[0]] == toy.labels[pairs[1]] ^ 1], 300, undirected=True)
    assert nll_ratio(toy, "evidence:sources=[compatibility]", graph=graph) < 0.3


@pytest.mark.parametrize(("classes", "calibration"), [(2, 100), (4, 15), (4, 300), (170, 300)])
def test_a_useless_graph_costs_next_to_nothing(toy, classes, calibration):
    ratios = [nll_ratio(toy, **noise_problem(seed, classes, calibration)) for seed in range(2)]
    assert np.mean(ratios) < 1.01


def test_it_does_without_edges_features_or_training_nodes(toy):
    no_edges = torch.empty(2, 0, dtype=torch.int64)
    assert nll_ratio(toy, graph=toy.graph.with_features(None)) < 0.8
    assert nll_ratio(toy, graph=calkit.Graph(no_edges, 300, toy.features, self_loops=False)) < 0.95
    assert nll_ratio(toy, graph=calkit.Graph(no_edges, 300)) < 1.01
    assert nll_ratio(toy, train=None) < 0.85


def test_without_a_graph_it_stays_near_temperature_scaling_where_that_is_right(toy):
    expected = fitted(toy, "ts").predict_proba(None, toy.logits)
    probs = fitted(toy, graph=None).predict_proba(None, toy.logits)
    torch.testing.assert_close(probs, expected, rtol=0, atol=0.05)


def test_without_known_labels_it_uses_the_sources_that_read_none(toy):
    unlabelled = fitted(toy).predict_proba(toy.graph, toy.logits, known=torch.full((300,), -1))
    expected = fitted(toy, "evidence:sources=[predictions]").predict_proba(toy.graph, toy.logits)
    assert (unlabelled - expected).abs().mean() < 0.02
    assert calkit.evaluate(toy.labels, probs=unlabelled, nodes=toy.test)["nll"] < scores(toy, "ts")["nll"]


def test_it_serves_several_labels_per_node(toy):
    labels, logits = torch.eye(4)[toy.labels].long(), toy.logits - 0.5
    nll = {}
    for name in ("ts", KEEPING):
        model = calkit.calibrator(name).fit(
            toy.graph, logits, labels, calibration=range(160), multilabel=True
        )
        probs = model.predict_proba(toy.graph, logits)
        assert (probs > 0.5).equal(logits > 0)
        nll[name] = calkit.evaluate(labels, probs=probs, nodes=toy.test, multilabel=True)["nll"]
    assert nll[KEEPING] < nll["ts"]


def test_another_graph_needs_its_own_labels_in_any_order(toy):
    model, order = fitted(toy), torch.randperm(300, generator=torch.Generator().manual_seed(0))
    graph = calkit.Graph(order.argsort()[toy.edge_index], 300, toy.features[order])
    with pytest.raises(calkit.InputError, match="not the graph that it was fitted on"):
        model.predict_proba(graph, toy.logits[order])
    renumbered = model.predict_proba(graph, toy.logits[order], known=known_of(toy)[order])
    torch.testing.assert_close(
        renumbered, model.predict_proba(toy.graph, toy.logits)[order], rtol=0, atol=1e-4
    )


def test_a_saved_file_holds_labels_only_if_asked(toy, tmp_path):
    model, path = fitted(toy), tmp_path / "model.safetensors"
    expected = model.predict_proba(toy.graph, toy.logits)
    model.save(path)
    assert sum(tensor.numel() for tensor in safetensors.torch.load_file(path).values()) < 120
    with pytest.raises(calkit.InputError, match="known="):
        calkit.load(path).predict_proba(toy.graph, toy.logits)
    assert calkit.load(path).predict_proba(toy.graph, toy.logits, known=known_of(toy)).equal(expected)
    model.save(path, embed_labels=True)
    assert calkit.load(path).predict_proba(toy.graph, toy.logits).equal(expected)


def test_a_misspelt_source_is_named():
    with pytest.raises(calkit.InputError, match=r"'neighbors'.*neighbours"):
        calkit.calibrator("evidence:sources=[neighbors]")


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=6), st.floats(0, 2))
def test_pooling_is_the_nearest_distribution_with_the_answer_on_top(logits, tie):
    log_probs, first = torch.tensor([logits]).log_softmax(1), torch.zeros(1, 1, dtype=torch.int64)
    posterior = log_probs[0].exp().double().numpy()
    nearest = minimize(
        lambda z: np.logaddexp.reduce(np.append(0, z)) - posterior[1:] @ z,
        np.zeros(len(logits) - 1),
        bounds=[(None, 0)] * (len(logits) - 1),
        tol=1e-12,
    ).x
    expected = torch.tensor([0, *nearest]).float().softmax(0)
    torch.testing.assert_close(
        keep_answers(log_probs, first, 0, room=0).softmax(1)[0], expected, rtol=0, atol=1e-3
    )
    kept = keep_answers(log_probs, first, tie)[0]
    assert (kept[0] > kept[1:]).all()


@given(st.floats(0, 2), st.sampled_from([0, 1]))
def test_kept_predictions_rise_strictly_with_the_posterior(tie, answer):
    log_probs = torch.stack([torch.zeros(2001), torch.linspace(-9, 9, 2001)], dim=1).log_softmax(1)
    positive = keep_answers(log_probs, torch.full((2001, 1), answer), tie).softmax(1)[:, 1]
    assert (positive.diff() > 0).all() and ((positive > 0.5) == answer).all()


def test_stacking_with_class_shifts_and_weights_is_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(20_000, generator=generator), torch.randint(1, 4, (20_000,), generator=generator)
    labels = torch.bernoulli((1.5 * x - 2).sigmoid(), generator=generator).long()
    column = torch.stack([0 * x, x], dim=1)
    (slope, shifts), _ = stack(0 * column, [Group([column], 1.0)], Targets(labels, weights.float()), 1.0)
    oracle = LogisticRegression().fit(x[:, None], labels, weights)
    assert (slope.item(), shifts.diff().item()) == pytest.approx(
        (oracle.coef_[0, 0], oracle.intercept_[0]), abs=0.01
    )


def test_the_refinement_finds_a_class_that_is_surer_than_it_seems_and_leaves_the_truth_alone():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8000, 4, generator=generator)
    logits -= logits.mean(1, keepdim=True)
    truth = (logits * torch.tensor([2.5, 1, 1, 1])).log_softmax(1)
    targets = Targets(truth.exp().multinomial(1, generator=generator)[:, 0])
    for given_, least, most in ((logits.log_softmax(1), 0.05, 0.02), (truth, 0, 0.005)):
        (refinement := Refinement(4)).fit(given_, targets)
        before, after = ((each.exp() - truth.exp()).abs().mean() for each in (given_, refinement(given_)))
        assert before >= least and after < most


def test_stacking_finds_the_weights_that_made_the_labels():
    generator = torch.Generator().manual_seed(0)
    offset, *columns = torch.randn(4, 20_000, 3, generator=generator)
    logits = offset + 0.8 * columns[0] - 0.5 * columns[1]
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    (weights,), trust = stack(offset, [Group(columns, 0.25)], Targets(labels))
    torch.testing.assert_close(weights, torch.tensor([0.8, -0.5, 0]), rtol=0, atol=0.03)
    assert trust > 0.999
    assert stack(offset, [Group(columns, 0.25, signed=False)], Targets(labels))[0][0][1] == 0
    assert stack(logits, [Group(columns, 0.25)], Targets(labels))[1] < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ["evidence", "correct_smooth"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_gpu_gives_what_a_cpu_gives(spec, sparse, toy):
    graph = toy.graph.with_features(toy.features * (toy.features > 1) if sparse else toy.features)
    expected = fitted(toy, spec, graph=graph).predict_proba(graph, toy.logits)
    probs = fitted(toy, spec, graph=graph, logits=toy.logits.cuda()).predict_proba(graph, toy.logits.cuda())
    torch.testing.assert_close(probs.cpu(), expected, rtol=0, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published", "bound"),
    [
        ("cora", False, 0.9),
        ("cora", True, 0.9),
        ("citeseer", True, 0.95),
        ("chameleon_filtered", False, 1.01),
    ],
)
def test_real_graphs(name, published, bound, toy, data_dir):
    data = load_dataset(data_dir / f"{name}.npz")
    split = published_split(data.labels, data.masks) if published else random_split(data.labels, 100)
    sets = {"train": split.train, "validation": split.calibration}
    logits = train_classifier("gcn", data.graph, data.labels, data.classes, **sets, dataset=name)
    problem = {"graph": data.graph, "logits": logits, "labels": data.labels, **split._asdict()}
    assert nll_ratio(toy, **problem) < bound
    for rival in ("wats", "hots", "correct_smooth"):
        assert nll_ratio(toy, rival, **problem) < 1.02
