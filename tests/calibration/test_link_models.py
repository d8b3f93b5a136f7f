"""`calibrate_model` on link predictors, with data as PyG's RandomLinkSplit leaves it."""

import pytest
import torch
from links import ring

import calkit

pytestmark = pytest.mark.pyg


def dots(x, pairs):
    return (x[pairs[0]] * x[pairs[1]]).sum(1)


class Named(torch.nn.Module):
    def forward(self, x, edge_index, edge_label_index):
        return dots(x, edge_label_index)


class OtherNames(torch.nn.Module):
    def forward(self, features, edges, queries):
        return dots(features, queries)[:, None]


class TakesData(torch.nn.Module):
    def forward(self, data):
        return dots(data.x, data.edge_label_index)


class SeesNoEdges(torch.nn.Module):
    def forward(self, x, edge_label_index):
        return dots(x, edge_label_index)


class OfNodes(torch.nn.Module):
    def forward(self, data):
        return data.x


CALLS = {
    Named: lambda data: (data.x, data.edge_index, data.edge_label_index),
    OtherNames: lambda data: (data.x, data.edge_index, data.edge_label_index),
    TakesData: lambda data: (data,),
    SeesNoEdges: lambda data: (data.x, data.edge_label_index),
}


@pytest.fixture(scope="module")
def splits():
    from torch_geometric import seed_everything
    from torch_geometric.data import Data
    from torch_geometric.transforms import RandomLinkSplit

    seed_everything(0)
    graph = ring().whole
    edges = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
    labels = (graph.features[:, 1] > graph.features[:, 0]).long()
    data = Data(x=graph.features, edge_index=edges, y=labels, val_mask=torch.arange(1500) < 300)
    _, validation, test = RandomLinkSplit(is_undirected=True)(data)
    test.edge_index = validation.edge_index
    return validation, test


def by_hand(method, validation):
    graph, pairs = calkit.Graph.from_pyg(validation), validation.edge_label_index
    rows = range(pairs.shape[1])
    return graph, method.fit(
        graph, dots(validation.x, pairs), validation.edge_label, calibration=rows, pairs=pairs
    )


@pytest.mark.parametrize("kind", CALLS)
def test_it_gives_what_a_fit_by_hand_gives(splits, kind):
    (validation, test), model = splits, kind()
    inputs = CALLS[kind](validation) if kind is OtherNames else None
    calibrated = calkit.calibrate_model(model, validation, inputs=inputs)
    graph, direct = by_hand(calkit.calibrator("evidence"), validation)
    expected = direct.predict(graph, dots(test.x, test.edge_label_index), pairs=test.edge_label_index).logits
    output = calibrated(*CALLS[kind](test))
    assert output.shape == model(*CALLS[kind](test)).shape
    torch.testing.assert_close(output.flatten(), expected.diff()[:, 0])
    assert calkit.evaluate(test.edge_label, logits=output)["nll"] < 0.2


def test_rules_priors_and_checkpoints(splits):
    validation, test = splits
    calibrated = calkit.calibrate_model(Named(), validation, rule="flag:recall=0.9")
    graph, direct = by_hand(calkit.rule("flag:recall=0.9"), validation)
    pairs, arguments = test.edge_label_index, CALLS[Named](test)
    assert torch.equal(calibrated.decide(*arguments), direct.decide(graph, dots(test.x, pairs), pairs=pairs))
    assert (calibrated(*arguments, prior=[0.99, 0.01]) < calibrated(*arguments) - 4).all()
    restored = calkit.CalibratedModel(Named(), calkit.calibrator("evidence"))
    restored.load_state_dict(calibrated.state_dict())
    assert torch.equal(restored(*arguments), calibrated(*arguments))


def test_as_many_pairs_as_edges(splits):
    validation, _ = splits
    calibrated, graph = calkit.calibrate_model(Named(), validation), calkit.Graph.from_pyg(validation)
    x, edges = validation.x, validation.edge_index
    for pairs in edges, edges.roll(1, 1) // 2:
        expected = calibrated.calibrator.predict(graph, dots(x, pairs), pairs=pairs).logits.diff()[:, 0]
        torch.testing.assert_close(calibrated(edge_label_index=pairs, x=x, edge_index=edges), expected)


def test_a_model_of_nodes_is_still_calibrated_on_nodes(splits):
    assert not calkit.calibrate_model(OfNodes(), splits[0], "ts").calibrator.shapes.pairs


def test_pairs_without_labels(splits):
    data = splits[0].clone()
    del data.edge_label
    with pytest.raises(calkit.InputError, match="edge_label"):
        calkit.calibrate_model(Named(), data)
