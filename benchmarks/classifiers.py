"""Training the standard classifiers, beside PyG with dense features and with sparse ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.harness import Case, Contest, Timed, now
from benchmarks.inputs import job, size_of
from calkit import Csr
from calkit.classifiers import fit_classifier
from calkit.registry import default_registry

CLASSIFIERS = ("gcn", "gat", "gin", "sage", "appnp", "resgcn")
EPOCHS = {"cora": 200, "pubmed": 50, "photo": 20, "170 classes, 77 features": 10, "mostly hubs": 10}


def training(classifier: str, name: str, epochs: int) -> Contest:
    """calkit's time includes its set-up. The peers' features are standardised and laid out ahead."""
    from benchmarks.plain import classifiers as plain

    data, spec = job(name), f"{classifier}:patience=none"
    settings = default_registry().create("classifier", spec)
    options = {"train": data.split.train, "validation": data.split.calibration}

    def fit(epochs: int) -> Any:
        classes = data.logits.shape[1]
        return fit_classifier(spec, data.fresh_graph(), data.labels, classes, epochs=epochs, **options)

    start = fit(3)
    expected = start(data.graph)

    def fit_plain(features: plain.Product) -> Timed:
        model = plain.NETWORKS[classifier](data, features, start)
        with torch.no_grad():
            logits = model.eval()()
        started = now()
        plain.train(model, data, settings, epochs)
        return Timed(now() - started, logits)

    mean, scale = start.first.buffers()
    features = {"PyG, dense features": ((data.dense_features - mean) * scale.T).matmul}
    if isinstance(data.graph.features, Csr):
        features["PyG, sparse features"] = plain.product_with(data.graph.features.scaled(None, scale[:, 0]))
    peers = {label: partial(fit_plain, product) for label, product in features.items()}
    return Contest(lambda: fit(epochs) and expected, peers)


def cases() -> Iterator[Case]:
    for classifier in CLASSIFIERS:
        for name, epochs in EPOCHS.items():
            if (classifier, name) == ("gat", "mostly hubs"):
                continue  # PyG would hold several tensors of 1.3 GB
            build = partial(training, classifier, name, epochs)
            yield Case(
                "Training a classifier", f"`{classifier}`, {name}, {epochs} epochs", build, 3, size_of(name)
            )
