import pytest
import torch

import calkit

pytestmark = pytest.mark.gpu
REGISTRY = calkit.Registry()
NAMES = [entry.name for entry in REGISTRY.entries("calibrator")]
SPECS = [
    *NAMES,
    *(f"{name}:preset=paper/cora" for name in NAMES if "paper/cora" in calkit.calibrator(name).presets),
    *(f"gets:backbone={entry.name}" for entry in REGISTRY.entries("expert")),
    *(f"gets:gate={entry.name}" for entry in REGISTRY.entries("gate")),
    *(f"cagcn:loss={entry.name}" for entry in REGISTRY.entries("loss")),
    *("gets:layers=3", "gets:structure=centrality", "gets:structure=node2vec", "cagcn:margin=0.5"),
]


def is_iterative(spec):
    return "max_epochs" in calkit.calibrator(spec).options


def fit(spec, toy, device, epochs=30):
    model = calkit.calibrator(
        spec, **({"max_epochs": epochs, "patience": None} if is_iterative(spec) else {})
    )
    nodes = {"calibration": toy.calibration.to(device), "train": toy.train.to(device)}
    return model.fit(toy.graph.to(device), toy.logits.to(device), toy.labels.to(device), **nodes)


def predict(model, toy, device):
    probs = model.predict_proba(toy.graph, toy.logits.to(device))
    assert probs.device.type == device
    return probs.cpu()


@pytest.mark.parametrize("spec", SPECS)
def test_a_fit_repeats_exactly_and_agrees_with_the_cpu(toy, spec, tmp_path):
    model = fit(spec, toy, "cuda")
    probs = predict(model, toy, "cuda")
    assert torch.equal(probs, predict(fit(spec, toy, "cuda"), toy, "cuda"))

    model.save(tmp_path / "model.safetensors", embed_labels=True)
    torch.testing.assert_close(
        predict(calkit.load(tmp_path / "model.safetensors"), toy, "cpu"), probs, rtol=0, atol=1e-4
    )

    # The gate's noise comes from each device's own generator; all else is the same computation.
    both = probs, predict(fit(spec, toy, "cpu"), toy, "cpu")
    nll = [calkit.evaluate(toy.labels, probs=each, nodes=toy.test)["nll"] for each in both]
    assert nll[0] == pytest.approx(nll[1], rel=0.1 if spec.startswith("gets") else 0.01)


@pytest.mark.parametrize("spec", list(filter(is_iterative, SPECS)))
def test_an_epoch_waits_for_the_gpu_once(toy, spec, count_waits):
    fit(spec, toy, "cuda", epochs=1)
    short, few = count_waits(lambda: fit(spec, toy, "cuda", epochs=3))
    long, many = count_waits(lambda: fit(spec, toy, "cuda", epochs=13))
    assert few > 0
    assert many - few <= long.epochs - short.epochs


@pytest.mark.parametrize("name", ["gets", "gats"])
@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("features", ["sparse", None])
def test_other_features_on_both_back_ends(toy, name, backend, features):
    toy.graph = toy.graph.with_features(features and calkit.Csr.from_dense(toy.features * (toy.features > 2)))
    with calkit.use_backend(backend):
        model = fit(f"{name}:preset=paper/cora", toy, "cuda")
        probs = predict(model, toy, "cuda")
    torch.testing.assert_close(probs, predict(model, toy, "cpu"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if "multilabel" in calkit.calibrator(name).tasks])
def test_several_labels_per_item(toy, name):
    labels = torch.eye(4, dtype=torch.int64)[toy.labels]

    def probs(device):
        logits, model = toy.logits.to(device), calkit.calibrator(name)
        model.fit(None, logits, labels.to(device), calibration=toy.calibration, multilabel=True)
        return model.predict_proba(None, logits).cpu()

    torch.testing.assert_close(probs("cuda"), probs("cpu"), rtol=0, atol=1e-3)


def test_scores_take_cuda_tensors(toy):
    def scores(device):
        labels, logits, nodes, graph = (x.to(device) for x in (toy.labels, toy.logits, toy.test, toy.graph))
        return dict(calkit.evaluate(labels, logits=logits, nodes=nodes, graph=graph))

    assert scores("cuda") == pytest.approx(scores("cpu"), abs=1e-6)
