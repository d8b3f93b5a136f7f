"""GETS and CaGCN with the authors' weights give the authors' outputs and gradients."""

import pytest
import torch
from released import assert_matches, example
from torch.nn.functional import cross_entropy

import calkit
from calkit.ops.aggregation import expert_shares


@pytest.fixture(autouse=True, params=["native", "portable"])
def backend(request):
    with calkit.use_backend(request.param):
        yield


def first_layer(stack, expert, get):
    """Views of an expert's first weights (or their gradients), in the order of its inputs."""
    readers = [reader for reader in stack.first.readers if expert in reader.blocks]
    return [
        get(r.weight)[r.blocks.index(expert)]
        if r.source.embed
        else get(r.weight).chunk(len(r.blocks), dim=1)[r.blocks.index(expert)]
        for r in readers
    ], readers


@torch.no_grad()
def released_gets(figures, shapes):
    options = {"hidden": 4, "feature_width": 2, "structure_width": 2, "dropout": 0, "k": figures["k"]}
    module = calkit.calibrator("gets", preset="paper/cora", **options).build(shapes)
    stack, gate = module.mixture.experts[0], module.mixture.gate
    for number, given in enumerate(figures["experts"]):
        given = {name: torch.tensor(value) for name, value in given.items() if name != "inputs"}
        weights, readers = first_layer(stack, number, lambda weight: weight)
        for weight, part in zip(weights, given["W1"].split([len(w) for w in weights]), strict=True):
            weight[:] = part
        for reader in readers:
            if reader.source.embed:
                reader.embedding[reader.blocks.index(number)] = torch.vstack([given["P"], given["c"]])
            elif hasattr(reader.values, "table"):
                reader.values.table[:] = given["degree_table"]
        stack.bias.view(7, 4)[number] = given["b1"]
        stack.later[0].weight[number], stack.later[0].bias[number] = given["W2"], given["b2"]
    given = {name: torch.tensor(value) for name, value in figures["gate"].items()}
    features, logits = gate.layer.readers
    features.embedding[0] = torch.vstack([given["P"], given["c"]])
    features.weight[0], logits.weight[:] = torch.hstack([given["Wg"], given["Wn"]]).split([2, 3])
    return module


@pytest.mark.parametrize("once", [False, True])
def test_gets_outputs(golden, once):
    figures, data = golden("gets"), example(golden)
    module, batch = released_gets(figures, data.shapes).eval(), calkit.Batch(data.context, once=once)
    assert_matches(module(batch), figures["calibrated_logits"])
    assert_matches(expert_shares(*module.mixture.gate(batch)[:2], 0, 7), figures["gates"])


def test_gets_gradients_from_the_calibration_rows_alone(golden):
    figures, data = golden("gets"), example(golden)
    module = released_gets(figures, data.shapes).eval()
    rows = data.calibration.sort().values
    nll = cross_entropy(module(calkit.Batch(data.context, rows)), data.labels[rows])
    nll.backward()
    stack, (features, logits) = module.mixture.experts[0], module.mixture.gate.layer.readers
    gradients = figures["nll_gradient"]
    assert_matches(nll, figures["nll"])
    assert_matches(torch.vstack([features.weight.grad[0], logits.weight.grad])[:, :7], gradients["gate.Wg"])
    assert_matches(
        torch.vstack(first_layer(stack, 6, lambda weight: weight.grad)[0]), gradients["experts.6.W1"]
    )
    assert_matches(stack.later[0].weight.grad[3], gradients["experts.3.W2"])


def test_gets_in_training(golden):
    figures, data = golden("gets"), example(golden)
    module, batch = released_gets(figures, data.shapes).train(), calkit.Batch(data.context)
    module.mixture.gate.noise = lambda scores: torch.tensor(figures["training"]["noise"]).T
    assert_matches(module(batch), figures["training"]["calibrated_logits"])
    assert_matches(batch.penalties[0], figures["training"]["balance_loss"])
    assert_matches(expert_shares(*module.mixture.gate(batch)[:2], 0, 7), figures["training"]["gates"])


def test_cagcn(golden):
    figures, data = golden("cagcn"), example(golden)
    module = calkit.calibrator("cagcn", preset="paper/cora").build(data.shapes).eval()
    network = module.network
    weights = {"W1": network.first.readers[0].weight, "b1": network.bias}
    weights |= {"W2": network.later[0].weight, "b2": network.later[0].bias}
    for name, weight in weights.items():
        weight.data = torch.tensor(figures[name]).view(weight.shape)
    logits = module(calkit.Batch(data.context))
    nll = cross_entropy(logits[data.calibration], data.labels[data.calibration])
    nll.backward()
    assert_matches(logits, figures["calibrated_logits"])
    assert_matches(nll, figures["nll"])
    assert_matches(weights["W1"].grad, figures["nll_gradient"]["W1"])
    assert_matches(weights["W2"].grad[0], figures["nll_gradient"]["W2"])
