import copy

import pytest
import torch
from torch import nn

import calkit

pytestmark = pytest.mark.pyg


@pytest.fixture
def data(toy):
    from torch_geometric.data import Data

    nodes = torch.arange(300)
    masks = {"train_mask": torch.isin(nodes, toy.train), "val_mask": torch.isin(nodes, toy.calibration)}
    return Data(toy.features, toy.edge_index, y=toy.labels, **masks)


def trained(data, outputs=4, loss=nn.functional.cross_entropy):
    from torch_geometric.nn import GCN

    torch.manual_seed(0)
    model = GCN(10, 8, 2, outputs, dropout=0.5, norm="batch_norm")
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(10):
        optimizer.zero_grad()
        loss(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    return model


class Adapter(nn.Module):
    def __init__(self, model, last=lambda logits: logits):
        super().__init__()
        self.model, self.last = model, last

    def forward(self, data):
        return self.last(self.model(data.x, data.edge_index))


class OtherNames(Adapter):
    def forward(self, features, links):
        return self.model(features, links)


def test_a_model_in_training_mode_is_left_as_it_was(data, toy):
    model = trained(data)
    model.convs[0].eval()
    modes, weights = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    output = calkit.calibrate_model(model, data)(data.x, data.edge_index)
    assert [m.training for m in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    logits = model.eval()(data.x, data.edge_index)
    by_hand = calkit.calibrator("evidence").fit(
        toy.graph, logits, data.y, calibration=toy.calibration, train=toy.train
    )
    torch.testing.assert_close(output.exp(), by_hand.predict_proba(toy.graph, logits))


def test_it_is_called_as_the_model_is(data):
    model = trained(data)
    expected = calkit.calibrate_model(model, data, "cagcn:max_epochs=3")(edge_index=data.edge_index, x=data.x)
    for other, arguments, options in [
        (Adapter(model), [data], {}),
        (OtherNames(model), [data.x, data.edge_index], {}),
        (OtherNames(model), [data.x, data.edge_index], {"inputs": (data.x, data.edge_index)}),
    ]:
        calibrated = calkit.calibrate_model(other, data, "cagcn:max_epochs=3", **options)
        torch.testing.assert_close(calibrated(*arguments), expected)


def test_probabilities_in_probabilities_out(data):
    model = trained(data)
    expected = calkit.calibrate_model(Adapter(model), data, "ts")(data).exp()
    calibrated = calkit.calibrate_model(Adapter(model, nn.Softmax(1)), data, "ts", probs=True)
    torch.testing.assert_close(calibrated(data), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("multilabel", [False, True])
def test_log_odds_keep_their_shape(data, multilabel):
    data.y = torch.stack([data.y % 2, data.y // 2], 1)[:, : 1 + multilabel].float()
    model = Adapter(
        trained(data, 1 + multilabel, nn.functional.binary_cross_entropy_with_logits), torch.squeeze
    )
    ratio = calkit.calibrate_model(model, data, "ts", multilabel=multilabel)(data) / model.eval()(data)
    assert ratio.shape == data.y.squeeze().shape
    assert ratio.min() > 0
    torch.testing.assert_close(ratio, ratio[0].expand_as(ratio), rtol=1e-3, atol=0)


def test_a_saved_calibrator_wraps_the_model_on_another_graph(data, tmp_path):
    model, smaller = trained(data), data.subgraph(torch.arange(200))
    calibrated = calkit.calibrate_model(model, data)
    calibrated.calibrator.save(tmp_path / "c.safetensors")
    loaded = calkit.CalibratedModel(model, calkit.load(tmp_path / "c.safetensors"))
    known = torch.where(smaller.train_mask, smaller.y, -1)
    first, second = (each(smaller.x, smaller.edge_index, known=known) for each in (calibrated, loaded))
    assert first.shape == (200, 4)
    assert torch.equal(first, second)


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
def test_graph_classification(data):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Pooled(GCNConv):
        def forward(self, x, edge_index, batch):
            return global_mean_pool(super().forward(x, edge_index), batch)

    parts = [data.subgraph(torch.arange(i, i + 10)) for i in range(0, 300, 10)]
    batch = Batch.from_data_list([Data(part.x, part.edge_index, y=part.y[:1]) for part in parts])
    calibrated = calkit.calibrate_model(Pooled(10, 4), batch, "ts", calibration=range(30))
    torch.testing.assert_close(
        calibrated(batch.x, batch.edge_index, batch.batch).exp().sum(1), torch.ones(30)
    )


def test_refusals(data):
    model = trained(data)
    with pytest.raises(calkit.InputError, match="returned a tuple"):
        calkit.calibrate_model(Adapter(model, lambda logits: (logits, logits)), data)
    del data.val_mask
    with pytest.raises(calkit.InputError, match="calibration="):
        calkit.calibrate_model(model, data)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 4)

    def forward(self, x, edge_index, edge_weight=None):
        weights = torch.ones(edge_index.shape[1]) if edge_weight is None else edge_weight
        messages = self.linear(x)[edge_index[0]] * weights[:, None]
        return torch.zeros(len(x), 4).index_add(0, edge_index[1], messages)


class PassingOn(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "nested": lambda model: PassingOn(nn.DataParallel(PassingOn(model))),
}


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("takes_data", [False, True])
def test_a_wrapper_changes_nothing(data, wrap, takes_data):
    data.edge_weight = 3 * torch.rand(data.num_edges)
    model = Adapter(Weighted()) if takes_data else Weighted()
    expected = calkit.calibrate_model(model, data, "ts").calibrator.temperature
    assert calkit.calibrate_model(wrap(model), data, "ts").calibrator.temperature == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
def test_weights_under_another_name_are_not_dropped(data):
    from torch_geometric.nn import GCN, GraphSAGE

    data.edge_attr = torch.rand(data.num_edges)
    for model in (Weighted(), nn.DataParallel(Weighted()), GCN(10, 4, 1)):
        with pytest.raises(calkit.InputError, match=r"inputs=\(data.x, data.edge_index, data.edge_attr\)"):
            calkit.calibrate_model(model, data)
    calkit.calibrate_model(GraphSAGE(10, 4, 1), data, "ts")


class Dense(Adapter):
    def forward(self, x, adjacency):
        return adjacency @ self.model(x)


@pytest.mark.filterwarnings("ignore::calkit.CalibrationWarning")
@pytest.mark.parametrize("form", ["adjacency", "its square", "none"])
def test_the_graph_of_data_is_used_without_an_edge_index(data, toy, form):
    adjacency = toy.graph.normalized.to_dense()
    inputs = {
        "adjacency": (data.x, adjacency),
        "its square": (data.x, adjacency @ adjacency),
        "none": (data.x,),
    }
    model = nn.Linear(10, 4) if form == "none" else Dense(nn.Linear(10, 4))
    logits, nodes = model(*inputs[form]).detach(), {"calibration": toy.calibration, "train": toy.train}
    expected = (
        calkit.calibrator("evidence").fit(toy.graph, logits, data.y, **nodes).predict_proba(toy.graph, logits)
    )
    calibrated = calkit.calibrate_model(model, data, inputs=inputs[form])
    torch.testing.assert_close(calibrated(*inputs[form]).exp(), expected)


def test_a_model_that_fails_on_the_usual_arguments_shows_the_way(data):
    with pytest.raises(calkit.InputError, match=r"(?s)failed on \(data.x, data.edge_index\).*inputs="):
        calkit.calibrate_model(Dense(nn.Linear(10, 4)), data)


def test_a_checkpoint_holds_the_calibration(data, tmp_path):
    calibrated = calkit.calibrate_model(trained(data), data)
    torch.save(nn.ModuleDict({"net": calibrated}).state_dict(), tmp_path / "checkpoint.pt")
    blank = calkit.CalibratedModel(trained(data), calkit.calibrator("ts"))
    nn.ModuleDict({"net": blank}).load_state_dict(torch.load(tmp_path / "checkpoint.pt"))
    assert blank(data.x, data.edge_index).equal(calibrated(data.x, data.edge_index))
    blank.load_state_dict(calibrated.model.state_dict(prefix="model."))
    assert blank(data.x, data.edge_index).equal(calibrated(data.x, data.edge_index))
