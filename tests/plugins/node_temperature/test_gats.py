import numpy as np
import pytest
import torch
from released import example
from torch.nn.functional import cross_entropy, leaky_relu, softplus
from twins import DEVICES, assert_alike

import calkit
from calkit.data import load_dataset, random_split

PRESET = "gats:preset=paper/cora"


def fitted(toy, spec="gats", **options):
    model = calkit.calibrator(spec, **options)
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_it_matches_the_released_code(golden, backend):
    given, gats = example(golden), golden("gats")
    module = calkit.calibrator(PRESET).build(calkit.Shapes(3))
    weights = {
        "theta": gats["Theta"],
        "gains": [[gats["g_t"]], [gats["g_n"]]],
        "base": gats["T0"],
        "omega": gats["omega"],
    }
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)
    context, labels, rows = given.context, given.labels, given.calibration
    with calkit.use_backend(backend):
        everywhere = module(calkit.Batch(context))
        nll = cross_entropy(module(calkit.Batch(context, rows)), labels[rows])
        nll.backward()
    wanted = gats["nll_gradient"]
    expected = [
        gats["calibrated_logits"],
        gats["nll"],
        [wanted["g_t"], wanted["g_n"]],
        wanted["omega"],
        wanted["T0"][0],
    ]
    actual = [everywhere, nll, module.gains.grad, module.omega.grad, module.base.grad]
    assert_alike(actual, map(torch.tensor, expected), tolerance=1e-6)


def test_it_follows_the_formula_on_a_directed_graph_without_loops():
    torch.manual_seed(0)
    graph = calkit.Graph(torch.randint(50, (2, 120)), 50, self_loops=False)
    z, train, rows = torch.randn(50, 5), torch.arange(8), torch.arange(4, 50, 3)
    module = calkit.calibrator(PRESET, heads=3).build(calkit.Shapes(5))
    for parameter in (parameters := list(module.parameters())):
        parameter.data += 0.3 * torch.rand_like(parameter)
    edges = graph.adjacency.to_dense().fill_diagonal_(1)
    g = torch.where(edges[:, train].any(1, keepdim=True), module.gains[1], 1).index_put(
        (train,), module.gains[0]
    )
    low, high = z.aminmax(dim=1, keepdim=True)
    tau = ((z - low) / (high - low)).sort(1).values @ module.theta
    alpha = leaky_relu(z @ z.T / (g * g.T), 0.2).masked_fill(edges == 0, -torch.inf).softmax(1)
    c = z.softmax(1).amax(1, keepdim=True)
    d = (edges * (c - c.T)).sum(1, keepdim=True) / edges.sum(1, keepdim=True)
    expected = (z / (module.base + softplus(module.omega * d + alpha @ (g * tau)).mean(1, keepdim=True)))[
        rows
    ]
    actual = module(calkit.Batch(calkit.Context(graph, z, train), rows))
    assert_alike(*([out, *torch.autograd.grad(out.sin().sum(), parameters)] for out in (actual, expected)))


@pytest.mark.parametrize("spec", ["gats", PRESET])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e14])
def test_constant_and_extreme_logits_give_probabilities(toy, spec, scale):
    toy.logits[::2] *= scale
    probs = fitted(toy, spec, max_epochs=20).predict_proba(toy.graph, toy.logits)
    torch.testing.assert_close(probs.sum(1), torch.ones(300))


def test_the_default_temperature_is_positive_whatever_the_weights(toy):
    model = fitted(toy, max_epochs=1)
    for parameter in model.module.parameters():
        parameter.data.fill_(-5)
    assert (model.predict(toy.graph, toy.logits).logits / toy.logits > 0).all()


def test_the_default_starts_from_temperature_scaling(toy):
    start = fitted(toy, max_epochs=1, lr=1e-12).predict_proba(toy.graph, toy.logits)
    torch.testing.assert_close(start, fitted(toy, "ts").predict_proba(None, toy.logits), rtol=0, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_it_learns_that_nodes_near_the_training_set_are_more_reliable(device):
    torch.manual_seed(0)
    n, train, calibration, test = 3100, torch.arange(100), torch.arange(100, 1600), torch.arange(1600, 3100)
    near = torch.arange(100, n, 2)
    graph = calkit.Graph(torch.stack([near % 100, near]), n, undirected=True)
    logits = 2 * torch.randn(n, 4)
    labels = (logits * torch.full((n, 1), 0.3).index_fill(0, near, 2)).softmax(1).multinomial(1)[:, 0]
    nll = {}
    for name in ("ts", "gats"):
        model = calkit.calibrator(name).fit(
            graph, logits.to(device), labels, calibration=calibration, train=train
        )
        nll[name] = cross_entropy(model.predict(graph, logits.to(device)).logits.cpu()[test], labels[test])
    assert nll["gats"] < 0.95 * nll["ts"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cora", "citeseer", "pubmed", "photo", "computers", "cs"])
def test_on_real_logits_the_preset_scores_as_released_and_the_default_is_safe(data_dir, golden, name):
    path = data_dir.parent / "golden" / "logits.npz"
    if not path.exists():
        pytest.skip("needs the released code's logits beside the real graphs")
    data, nll = (
        load_dataset(data_dir / f"{name}.npz"),
        {"ts": [], "gats": [], f"gats:preset=paper/{name}": []},
    )
    for run, logits in enumerate(torch.from_numpy(np.load(path)[name]).float()):
        train, calibration, test = random_split(data.labels, run)
        for spec, values in nll.items():
            model = calkit.calibrator(spec, seed=run)
            model.fit(data.graph, logits, data.labels, calibration=calibration, train=train)
            values.append(cross_entropy(model.predict(data.graph, logits).logits[test], data.labels[test]))
    ts, default, released = map(np.mean, nll.values())
    assert default < 1.02 * ts
    assert released == pytest.approx(golden("released_scores")[name]["gats"]["nll"], rel=0.03)
