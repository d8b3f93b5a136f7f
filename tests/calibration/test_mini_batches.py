"""A calibrated model on mini-batches, with their ids and without."""

import pickle
import warnings
from functools import partial

import pytest
import torch

import calkit
from calkit import CalibrationWarning, InputError

pytestmark = pytest.mark.pyg


@pytest.fixture
def data(toy):
    from torch_geometric.data import Data

    masks = {
        name: torch.isin(torch.arange(300), rows)
        for name, rows in [("train_mask", toy.train), ("val_mask", toy.calibration)]
    }
    return Data(x=torch.cat([toy.logits, toy.features], 1), edge_index=toy.edge_index, y=toy.labels, **masks)


class Model(torch.nn.Module):
    """The first four features, of a node and of its neighbours."""

    def __init__(self):
        super().__init__()
        self.share = torch.nn.Parameter(torch.tensor(0.05))

    def forward(self, x, edge_index):
        return x[:, :4].index_add(0, edge_index[1], self.share * x[edge_index[0], :4])


class OnData(Model):
    def forward(self, data):
        return super().forward(data.x, data.edge_index)


class WithIds(Model):
    def forward(self, x, edge_index, n_id):
        return super().forward(x, edge_index) + (n_id[:, None] % 4 == torch.arange(4)) / 9


def loader(data, size=16):
    """PyG's loader, of which `NeighborLoader` is the subclass whose sampler needs a compiled library."""
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    class OneHop(BaseSampler):
        sample_from_edges = None

        def sample_from_nodes(self, index):
            edge = torch.isin(data.edge_index[1], index.node).nonzero()[::2, 0]
            others = data.edge_index[0, edge].unique()
            node = torch.cat([index.node, others[~torch.isin(others, index.node)]])
            place = torch.zeros(300, dtype=torch.int64).index_copy(0, node, torch.arange(len(node)))
            return SamplerOutput(
                node, *place[data.edge_index[:, edge]], edge, metadata=(index.input_id, None)
            )

    return NodeLoader(data, OneHop(), torch.arange(299, 267, -1), batch_size=size)


@pytest.mark.parametrize("spec", ["evidence", "ts", "gets:max_epochs=2"])
def test_batches_get_the_whole_graphs_answers(data, spec):
    calibrated = calkit.calibrate_model(Model(), data, spec)
    whole = calibrated(data.x, data.edge_index)
    for batch in loader(data):
        assert calibrated(batch.x, batch.edge_index, n_id=batch.n_id).equal(whole[batch.n_id])
        assert calibrated(batch).equal(whole[batch.n_id])


def test_a_model_may_take_the_data_or_the_ids_itself(data):
    data.n_id, batch = torch.arange(300), next(iter(loader(data)))
    for model, names in [(OnData(), None), (WithIds(), ["x", "edge_index", "n_id"])]:
        calibrated = calkit.calibrate_model(model, data)
        whole, part = (
            calibrated(*([each[name] for name in names] if names else [each])) for each in (data, batch)
        )
        assert part.equal(whole[batch.n_id])


def test_rules_and_priors_are_looked_up_too(data):
    calibrated, batch = (
        calkit.calibrate_model(Model(), data, rule="sets:by=class,coverage=0.8"),
        next(iter(loader(data))),
    )
    assert calibrated.decide(batch).equal(calibrated.decide(data)[batch.n_id])
    prior = [0.7, 0.1, 0.1, 0.1]
    torch.testing.assert_close(calibrated(batch, prior=prior), calibrated(data, prior=prior)[batch.n_id])


def test_answers_follow_the_models_weights(data):
    calibrated, batch = calkit.calibrate_model(Model(), data), next(iter(loader(data)))
    before = calibrated(batch)
    calibrated.model.load_state_dict({"share": torch.tensor(0.06)})
    assert not calibrated(batch).equal(before) and calibrated(batch).equal(calibrated(data)[batch.n_id])


def test_answers_follow_the_data_and_a_new_fit(data, toy):
    calibrated = calkit.calibrate_model(Model(), data, "wats:max_epochs=1")
    refit = partial(calibrated.calibrator.fit, toy.graph, 2 * toy.logits, toy.labels, calibration=toy.test)
    for change in (lambda: None, lambda: data.x.mul_(2), refit):
        change()
        batch = next(iter(loader(data)))
        assert calibrated(batch).equal(calibrated(data)[batch.n_id])


def test_a_batch_of_a_graph_with_several_types(toy):
    from torch_geometric.data import HeteroData

    class Typed(torch.nn.Module):
        def forward(self, x_dict, edge_index_dict):
            return {"a": x_dict["a"][:, :4], "b": x_dict["b"]}

    data = HeteroData(
        a={"x": torch.cat([toy.logits, toy.features], 1), "y": toy.labels}, b={"x": toy.features}
    )
    data["a", "to", "b"].edge_index = toy.edge_index
    calibrated, ids = calkit.calibrate_model(Typed(), data, calibration=toy.calibration), torch.tensor([4, 9])
    batch = data.subgraph({"a": ids})
    batch["a"].n_id, expected = ids, calibrated(data)["a"][ids]
    assert calibrated(batch)["a"].equal(expected)
    assert calibrated(batch.x_dict, batch.edge_index_dict, n_id=ids)["a"].equal(expected)


def test_a_restored_model_and_another_graph_need_prepare(data):
    original, batch = calkit.calibrate_model(Model(), data), next(iter(loader(data)))
    restored = calkit.CalibratedModel(Model(), calkit.calibrator("evidence"))
    restored.load_state_dict(original.state_dict())
    with pytest.raises(InputError, match=r"no whole graph.*prepare"):
        restored(batch)
    restored.prepare(data)
    assert restored(batch).equal(original(batch))
    with pytest.raises(InputError, match="features are not"):
        original(batch.x, batch.edge_index, n_id=batch.n_id.flip(0))
    with pytest.raises(InputError, match="outside"):
        original(batch.x, batch.edge_index, n_id=batch.n_id + 300)
    with pytest.raises(InputError, match="shape"):
        original(batch.x, batch.edge_index, n_id=batch.n_id[:16])
    assert data.x[0].numpy().tobytes() not in pickle.dumps(original.__getstate__() | {"_modules": None})


@pytest.mark.parametrize("spec", ["evidence", "cagcn:max_epochs=2", "wats:max_epochs=2"])
@pytest.mark.parametrize("size", [2, 32])
def test_a_batch_without_ids_is_never_silent(data, spec, size):
    calibrated, batch = calkit.calibrate_model(Model(), data, spec), next(iter(loader(data, size)))
    known = batch.y.where(batch.train_mask | batch.val_mask, -1)
    if spec == "evidence":
        with pytest.raises(InputError, match="n_id"):
            calibrated(batch.x, batch.edge_index)
    with pytest.warns(CalibrationWarning, match="part of that graph"):
        calibrated(batch.x, batch.edge_index, known=known)


def test_a_temperature_takes_any_batch(data):
    calibrated, batch = calkit.calibrate_model(Model(), data, "ts"), next(iter(loader(data)))
    batch.x = batch.x + 1
    with warnings.catch_warnings(action="error"):
        assert calibrated(batch).equal(calibrated(batch.x, batch.edge_index))
