import pytest
import torch
from generated import communities

import calkit

pytestmark = pytest.mark.pyg(layers=False)


class Scaled(torch.nn.Module):
    def forward(self, x, edge_index):
        return 3 * x[:, :4]


@pytest.fixture(scope="module")
def data():
    from torch_geometric.data import Data

    drawn = communities(0, n=900, known=0.6)
    masks = {"train_mask": drawn.nodes["train"], "val_mask": drawn.nodes["calibration"]}
    return Data(drawn.features, drawn.graph.edge_index, y=drawn.labels, known=drawn.known, **masks)


def test_the_model_decides_as_its_rule_and_keeps_it_in_a_checkpoint(data):
    arguments = data.x, data.edge_index
    graph, logits = calkit.Graph.from_pyg(data), Scaled()(*arguments)
    rule = calkit.rule("sets").fit(graph, logits, data.y, calibration=data.val_mask, train=data.train_mask)
    expected = rule.apply(graph, logits)
    model = calkit.calibrate_model(Scaled(), data, rule="sets")
    assert model.decide(*arguments).equal(expected.chosen)
    torch.testing.assert_close(model(*arguments, known=data.known).exp(), expected.probs)
    other = calkit.calibrate_model(Scaled(), data, "ts")
    with pytest.raises(calkit.InputError, match="has no rule"):
        other.decide(*arguments)
    other.load_state_dict(model.state_dict())
    assert other.decide(*arguments).equal(expected.chosen)


def test_a_calibrator_and_held_out_nodes_reach_the_rule(data, tmp_path):
    fresh = torch.arange(800, 900)
    model = calkit.calibrate_model(Scaled(), data, "vs", rule=calkit.rule("sets"), held_out=fresh)
    model.rule.save(tmp_path / "rule")
    loaded = calkit.load(tmp_path / "rule")
    assert loaded.calibrator.name == "vs" and loaded.held_out.equal(fresh)
    with pytest.raises(calkit.InputError, match="Pass rule="):
        calkit.calibrate_model(Scaled(), data, held_out=fresh)
