import copy

import pytest
import torch

import calkit
from calkit import Batch, Context, Schedule, Shapes, descend
from calkit.utils import memory


def regression():
    torch.manual_seed(0)
    module, x = (
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)),
        torch.randn(20, 3),
    )
    return module, lambda net: torch.nn.functional.mse_loss(net(x), torch.ones(20, 1))


@pytest.mark.parametrize("replay", [False, True])
def test_steps_are_those_of_torch_adam(replay, capfd):
    module, loss = regression()
    twin = copy.deepcopy(module)
    optimiser = torch.optim.Adam(twin.parameters(), lr=0.05, weight_decay=0.01)
    for _ in range(12):
        optimiser.zero_grad()
        loss(twin).backward()
        optimiser.step()
    schedule = Schedule(12, None, 0.05, 0.01, restore=False, replay=replay)
    descend(module, lambda: loss(module), lambda: loss(module), schedule)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("values", "options", "epochs", "kept"),
    [
        ([5, 3, 4, 4, 1], {}, 4, 1),
        ([5, 3, 3, 4, 4, 1], {"ties_improve": True}, 5, 2),
        ([5, float("nan"), float("nan")], {}, 3, 0),
        ([5, 6, 4.5, 7, 7], {"least_gain": 1}, 4, 0),
        ([5, 6, 5.5, 3, 7, 7], {"least_gain": 1}, 5, 3),
    ],
)
def test_stopping_restores_the_right_weights(values, options, epochs, kept):
    module, loss = regression()
    states = []

    def stopping():
        states.append(copy.deepcopy(module.state_dict()))
        return torch.tensor(float(values[len(states) - 1]))

    assert len(descend(module, lambda: loss(module), stopping, Schedule(99, 2, 0.1, **options))) == epochs
    torch.testing.assert_close(module.state_dict(), states[kept], rtol=0, atol=0)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("backbone", ["gcn", "gat", "gin", "mlp"])
@pytest.mark.parametrize("density", [0.02, 0.4, 1])
def test_a_few_rows_of_a_directed_graph_give_what_all_rows_do(backbone, layers, density):
    torch.manual_seed(0)
    features = torch.randn(200, 60) * (torch.rand(200, 60) < density)
    graph = calkit.Graph(torch.randint(200, (2, 500)), 200, features)
    context = Context(graph, torch.randn(200, 3))
    model = calkit.calibrator("gets", preset="paper/cora", backbone=backbone, layers=layers, dropout=0)
    module = model.build(Shapes.of(graph, 3)).eval()
    for weight in module.mixture.gate.parameters():
        torch.nn.init.normal_(weight)
    training, stopping = Batch.pair(context, torch.arange(5, 20), torch.arange(90, 99))
    assert len(training.sources) < 100
    with torch.no_grad():
        held_out = module(stopping)
    part, whole = module(training), module(Batch(context, once=True))
    torch.testing.assert_close(
        torch.cat([part, held_out]), torch.cat([whole[5:20], whole[90:99]]), rtol=1e-4, atol=1e-4
    )
    gradients = [torch.autograd.grad(out.sum(), list(module.parameters())) for out in (part, whole[5:20])]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_a_fit_that_cannot_fit_is_refused_first(toy, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    model = calkit.calibrator("gets", hidden=4096, layers=4)
    with pytest.raises(calkit.InputError, match=r"Fitting gets needs about \d+\.\d GB .* 0\.1 GB is free"):
        model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration)


def test_fitting_works_inside_no_grad_inference_mode_and_autocast(toy):
    def probs(logits):
        model = calkit.calibrator("gets", preset="paper/cora", max_epochs=5)
        return model.fit(toy.graph, logits, toy.labels, calibration=toy.calibration).predict_proba(
            toy.graph, logits
        )

    results = []
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast("cpu"), torch.enable_grad()):
        with mode:
            results.append(probs(toy.logits.clone()))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("spec", ["ts", "vs", "cagcn", "evidence"])
def test_a_large_offset_on_float64_logits_changes_nothing(spec, toy):
    def probs(logits):
        model = calkit.calibrator(spec).fit(toy.graph, logits, toy.labels, calibration=toy.calibration)
        return model.predict_proba(toy.graph, logits)

    logits = toy.logits.double() - toy.logits.amax(1, keepdim=True)
    torch.testing.assert_close(probs(logits + 1e7), probs(logits), rtol=0, atol=1e-4)
