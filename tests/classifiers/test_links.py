"""The dot-product link predictors."""

import pytest
import torch
from links import ring

import calkit
from calkit.classifiers import fit_classifier, fit_links


def trained(spec, graph, **options):
    data = ring()
    return fit_links(spec, graph, data.pairs[:, data.calibration], data.labels[data.calibration], **options)


@pytest.mark.parametrize(("spec", "featureless"), [("gcn:hidden=16", True), ("appnp:hidden=8", False)])
def test_it_ranks_held_out_edges_first(spec, featureless):
    data = ring()
    graph = data.graph.with_features(None) if featureless else data.graph
    scores = trained(spec, graph, epochs=15)(graph, data.pairs)
    assert calkit.evaluate(data.labels, logits=scores, nodes=data.test)["roc_auc"] > 0.8


def test_a_seed_repeats():
    data = ring()
    runs = [trained("gcn", data.graph, epochs=2, seed=seed)(data.graph, data.pairs) for seed in (0, 0, 1)]
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])


def test_classifiers_of_other_rows_are_refused():
    graph = ring().graph
    with pytest.raises(calkit.InputError, match="cannot score pairs"):
        trained("pooled_gcn", graph)
    with pytest.raises(calkit.InputError, match="classifies pairs"):
        fit_classifier("dot_gcn", graph, torch.zeros(1500), 2, train=[0], validation=[1])
    with pytest.raises(calkit.InputError, match="both labels"):
        fit_links("gcn", graph, [[0], [1]], [1])
