import pytest
import torch

from calkit.classifiers import fit_classifier

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("name", ["gcn", "gat", "gin", "sage", "appnp", "resgcn"]),
    pytest.mark.parametrize("protocol", ["standard", "paper"]),
]


@pytest.fixture
def fit(toy, name, protocol):
    def run(graph, epochs=20):
        options = {"train": toy.train, "validation": toy.calibration, "protocol": protocol, "epochs": epochs}
        return fit_classifier(name, graph, toy.labels, 4, **options)

    return run


@pytest.mark.parametrize("features", ["dense", "sparse", None])
def test_training_repeats_exactly_and_agrees_with_the_cpu(toy, fit, features):
    sparse = (toy.features * (toy.features > 1)).to_sparse()
    graph = toy.graph.with_features({"dense": toy.features, "sparse": sparse, None: None}[features])
    first, second = (fit(graph.to("cuda"))(graph.to("cuda")) for _ in range(2))
    assert first.device.type == "cuda"
    assert torch.equal(first, second)
    assert (first.argmax(1).cpu() == fit(graph)(graph).argmax(1)).float().mean() > 0.9


def test_an_epoch_waits_for_the_gpu_once(toy, fit, count_waits):
    graph = toy.graph.to("cuda")
    fit(graph, 1)
    few, many = (count_waits(lambda epochs=epochs: fit(graph, epochs))[1] for epochs in (3, 13))
    assert many - few == 10
