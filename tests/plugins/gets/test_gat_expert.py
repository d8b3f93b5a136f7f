import pytest
import torch
from twins import assert_alike

import calkit


def as_gatconv(attention, heads):
    """PyG's layer, with the given heads of a GraphAttention and no projection of its own."""
    from torch_geometric.nn import GATConv

    scorer = attention.scorer[heads]
    layer = GATConv(scorer.shape[:2].numel(), scorer.shape[1], len(scorer))
    layer.lin.weight.data = torch.eye(scorer.shape[:2].numel())
    layer.att_dst.data, layer.att_src.data = scorer[None].unbind(3)
    layer.bias.data = attention.bias.view(len(attention.scorer), -1)[heads].flatten()
    return layer


@pytest.mark.slow
@pytest.mark.parametrize("preset", [None, "paper/cora"])
@pytest.mark.parametrize(("layers", "hidden", "outputs"), [(1, 16, 1), (2, 16, 4), (3, 5, 1), (4, 8, 4)])
@pytest.mark.pyg
def test_each_stacked_expert_is_a_pyg_network(toy, layers, hidden, outputs, preset):
    torch.manual_seed(0)
    options = {"inputs": ("logits", "logits"), "layers": layers, "hidden": hidden, "preset": preset}
    stack = calkit.Registry().expert("gat", calkit.Shapes(4, outputs=outputs), **options).eval()
    for parameter in stack.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    context = calkit.Context(toy.graph, toy.logits)
    first = calkit.ops.product_sum(stack.first(context), stack.bias, stack.first.columns)
    expected = []
    for expert, x in enumerate(first.chunk(2, dim=1)):
        for depth in range(layers):
            attends = not (preset and 0 < depth == layers - 1)
            if depth:
                layer = stack.later[depth - 1]
                x = (x.relu() if attends else x) @ layer.weight[expert] + layer.bias[expert]
            if attends:
                heads = torch.arange(len(stack.attention[depth].scorer)).chunk(2)[expert]
                x = as_gatconv(stack.attention[depth], heads)(x, toy.graph.edge_index)
        expected.append(x)
    assert_alike([stack(calkit.Batch(context, toy.test))], [torch.cat(expected, dim=1)[toy.test]])


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_gets_trains_gat_experts(toy, layers):
    model = calkit.calibrator(f"gets:backbone=gat,layers={layers},preset=paper/cora,lr=0.02,max_epochs=30")
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    assert model.history["stopping"].min() < 0.9 * model.history["stopping"][0]
    assert model.predict_proba(toy.graph, toy.logits).shape == (300, 4)
