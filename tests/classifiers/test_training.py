from statistics import mean

import pytest
import torch
from twins import DEVICES

import calkit
from calkit.classifiers import fit_classifier, train_classifier
from calkit.data import load_dataset, random_split

CLASSIFIERS = ["gcn", "gat", "gin", "sage", "appnp", "resgcn"]


def fit(toy, name="gcn", **changes):
    arguments = {"graph": toy.graph, "labels": toy.labels, "classes": 4, "epochs": 40}
    return fit_classifier(name, **arguments | {"train": toy.train, "validation": toy.calibration} | changes)


def accuracy(logits, toy, nodes):
    return (logits.argmax(1).cpu() == toy.labels)[nodes].float().mean().item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("protocol", ["standard", "paper"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_it_learns_and_repeats_without_the_test_labels(toy, name, protocol, device):
    graph, state = toy.graph.to(device), torch.get_rng_state()
    logits = fit(toy, name, graph=graph, protocol=protocol)(graph)
    assert torch.equal(torch.get_rng_state(), state)
    assert accuracy(logits, toy, toy.test) > 0.8
    hidden = toy.labels.index_fill(0, toy.test, -1)
    assert torch.equal(fit(toy, name, graph=graph, protocol=protocol, labels=hidden)(graph), logits)
    assert not torch.equal(fit(toy, name, graph=graph, protocol=protocol, seed=1)(graph), logits)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_it_learns_from_the_edges_alone(toy, name):
    graph = toy.graph.with_features(None)
    assert accuracy(fit(toy, name, graph=graph)(graph), toy, toy.test) > 0.55


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_both_back_ends_train_alike(toy, name):
    with calkit.use_backend("portable"):
        expected = fit(toy, name, epochs=5)(toy.graph)
    torch.testing.assert_close(fit(toy, name, epochs=5)(toy.graph), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("protocol", ["standard", "paper"])
def test_the_standard_protocol_keeps_the_best_weights_and_the_paper_s_the_last(toy, protocol):
    seen = {}
    toy.labels[toy.calibration] = (toy.labels[toy.calibration] + 1) % 4
    options = {"protocol": protocol, "on_epoch": lambda epoch, model: seen.update({epoch: model(toy.graph)})}
    logits = fit(toy, **options)(toy.graph)
    best = max(reversed(seen), key=lambda epoch: accuracy(seen[epoch], toy, toy.calibration))
    assert list(seen) == list(range(40)) and best < 39
    assert torch.equal(logits, seen[best if protocol == "standard" else 39])
    assert torch.equal(logits, fit(toy, protocol=protocol)(toy.graph))


@pytest.mark.parametrize("protocol", ["standard", "paper"])
@pytest.mark.parametrize("dataset", [None, "ogbn-arxiv"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_replayed_epochs_equal_watched_ones(toy, name, dataset, protocol):
    graph = toy.graph.with_features(toy.features * (toy.features > 1))
    options = {"graph": graph, "dataset": dataset, "protocol": protocol, "epochs": 7}
    watched = fit(toy, name, **options, on_epoch=lambda *_: None)
    torch.testing.assert_close(fit(toy, name, **options).state_dict(), watched.state_dict())


def test_it_learns_several_labels_with_some_missing(toy):
    labels = torch.stack([toy.labels % 2, toy.labels // 2], dim=1)
    given = labels.where(torch.rand(300, 2, generator=torch.Generator().manual_seed(0)) > 0.2, -1)
    logits = fit(toy, labels=given, classes=2, multilabel=True)(toy.graph)
    assert ((logits > 0) == labels)[toy.test].float().mean() > 0.85


def test_the_units_of_features_do_not_matter(toy):
    rescaled = toy.graph.with_features(toy.features * torch.logspace(-3, 6, 10) + torch.logspace(-2, 7, 10))
    expected = fit(toy, epochs=10)(toy.graph)
    torch.testing.assert_close(fit(toy, graph=rescaled, epochs=10)(rescaled), expected, rtol=0, atol=1e-2)


def test_the_given_loss_is_what_is_trained(toy):
    smoothed = fit(toy, loss=torch.nn.CrossEntropyLoss(label_smoothing=0.6))(toy.graph)
    assert smoothed.softmax(1).amax(1).mean() < fit(toy)(toy.graph).softmax(1).amax(1).mean() - 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "gnc"}, "no classifier 'gnc'"),
        ({"protocol": "released"}, "no protocol"),
        ({"paper_config": "ours"}, "no paper_config"),
        ({"graph": None}, "calkit.Graph"),
        ({"classes": 1}, "classes must be"),
        ({"classes": 3}, "the label 3"),
        ({"epochs": 0}, "epochs must be"),
        ({"validation": torch.arange(50, 70)}, "train and validation"),
        ({"loss": lambda logits, labels: logits.sum() * torch.nan}, "diverged"),
    ],
)
def test_bad_input_is_named(toy, changes, message):
    with pytest.raises(calkit.InputError, match=message):
        fit(toy, **changes)


def test_a_job_too_large_for_the_memory_is_refused(toy, monkeypatch):
    monkeypatch.setattr("calkit.utils.memory.available_bytes", lambda _: 10**8)
    with pytest.raises(calkit.InputError, match=r"Training a GCN needs about 0\.8 GB"):
        fit(toy, graph=calkit.Graph(toy.edge_index, 1000), classes=100_000)


def test_a_graph_that_does_not_fit_the_weights_is_refused(toy):
    with pytest.raises(calkit.InputError, match="5 features, but the classifier 10"):
        fit(toy, epochs=1)(toy.graph.with_features(toy.features[:, :5]))
    with pytest.raises(calkit.InputError, match="301 nodes, but the classifier embeds 300"):
        fit(toy, epochs=1, graph=toy.graph.with_features(None))(calkit.Graph(toy.edge_index, 301))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "protocol", "least"),
    [("gcn", "paper", 0.81), *((name, "standard", 0.82) for name in ("gcn", "gat", "sage", "appnp"))]
    + [(name, "standard", 0.78) for name in ("gin", "resgcn")],
)
def test_accuracy_on_cora(data_dir, name, protocol, least):
    cora = load_dataset(data_dir / "cora.npz")
    runs = []
    for seed in range(3):
        train, validation, test = random_split(cora.labels, seed)
        options = {"train": train, "validation": validation, "dataset": "cora", "protocol": protocol}
        logits = train_classifier(name, cora.graph, cora.labels, 7, seed=seed, **options)
        runs.append(calkit.evaluate(cora.labels, logits=logits, nodes=test))
    assert mean(run["accuracy"] for run in runs) > least
    # The paper's GCN stops far short of convergence, and so is badly under-confident.
    assert (mean(run["ece"] for run in runs) > 0.19) == (protocol == "paper")
