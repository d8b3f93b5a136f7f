"""The rules for classifiers, of nodes, of pairs and of whole graphs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.classifiers import fit_classifier, fit_links, pooled, training
from calkit.classifiers.network import context_of
from calkit.collections import GraphSet
from calkit.graph.pairs import undirected_edges
from calkit.metrics import evaluate
from calkit.ops import pair_products
from calkit.registry.options import as_written
from calkit.testing import samples
from calkit.testing.probes import require, require_close, require_finite
from calkit.testing.rules import CPU, Rules, Subject
from calkit.testing.samples import CLASSES, NODES, TEST, Sample, ordinary
from calkit.utils.torch_state import seeded

RULES = Rules()
_FEW_EPOCHS, _MANY_EPOCHS = 2, 60


def _made(subject: Subject) -> Any:
    return subject.registry.create("classifier", subject.entry.name, given=subject.options)


def _outputs(subject: Subject) -> int:
    """A link predictor is checked by its embeddings."""
    return _made(subject).widths[-1] if _made(subject).rows == "pair" else CLASSES


def _pairs(sample: Sample, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """All pairs of the nodes, and whether they share a class, as most edges' ends do."""
    pairs = torch.combinations(nodes).T
    return pairs, sample.labels[pairs[0]] == sample.labels[pairs[1]]


def _data(subject: Subject, sample: Sample) -> Any:
    """For a classifier of graphs, each node becomes a path of three nodes with noisy signs of its class."""
    if _made(subject).rows != "graph":
        return sample.graph
    generator, path = torch.Generator().manual_seed(0), [[0, 1, 1, 2], [1, 0, 2, 1]]
    features = torch.eye(CLASSES)[sample.labels, None] + 0.3 * torch.randn(
        NODES, 3, CLASSES, generator=generator
    )
    return GraphSet.from_graphs([(path, x) for x in features], sample.labels)


def _untrained(subject: Subject, sample: Sample) -> Module:
    data = _data(subject, sample)
    if isinstance(data, GraphSet):
        return pooled.untrained(_made(subject), data, sample.nodes["train"]).eval()
    return training.untrained(_made(subject), context_of(data), _outputs(subject)).eval()


def _trained(subject: Subject, sample: Sample, epochs: int = _FEW_EPOCHS) -> Module:
    options = ",".join(f"{name}={as_written(value)}" for name, value in subject.options.items())
    spec, data = f"{subject.entry.name}:{options}", _data(subject, sample)
    # The larger set trains, so that a weak model learns enough.
    given = {"train": sample.nodes["calibration"], "validation": sample.nodes["train"], "epochs": epochs}
    if isinstance(data, GraphSet):
        return pooled.fit_pooled(spec, data, plugins=subject.registry, **given)
    if _made(subject).rows == "pair":
        if not data.cached(undirected_edges).nnz:
            return _untrained(subject, sample)  # there is nothing to train on
        held_out = _pairs(sample, sample.nodes["train"])
        return fit_links(spec, data, *held_out, epochs=epochs, plugins=subject.registry).encoder
    return fit_classifier(spec, data, sample.labels, CLASSES, plugins=subject.registry, **given)


def _logits(subject: Subject, sample: Sample, epochs: int = _FEW_EPOCHS) -> Tensor:
    return _trained(subject, sample, epochs)(_data(subject, sample))


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    _logits(subject, ordinary())


@RULES.add("shapes", "Return a row of logits for each node or graph, with a column for each class.")
def _shapes(subject: Subject) -> None:
    shape = list(_untrained(subject, ordinary())(_data(subject, ordinary())).shape)
    wanted = [NODES, _outputs(subject)]
    require(shape == wanted, f"It returns the shape {shape}, not {wanted}.")


@RULES.add("logits", "Leave out the last softmax: the loss applies one.")
def _returns_logits(subject: Subject) -> None:
    logits = _logits(subject, ordinary())
    require(logits.min() < 0 or (logits.sum(1) - 1).abs().max() > 1e-3, "It returns probabilities.")


@RULES.add("learns", "Check the learning rate, and that no detach or argmax cuts the gradients off.")
def _learns(subject: Subject) -> None:
    logits = _logits(subject, sample := ordinary(), _MANY_EPOCHS)
    if _made(subject).rows == "pair":
        pairs, alike = _pairs(sample, torch.arange(NODES)[TEST])
        area = evaluate(alike, logits=pair_products(logits, pairs))["roc_auc"]
        require(area > 0.65, f"Its ROC AUC on easy pairs is {area:.0%}.")
        return
    accuracy = (logits.argmax(1) == sample.labels)[TEST].float().mean()
    require(accuracy > 1.5 / CLASSES, f"Its accuracy on {CLASSES} easy classes is {accuracy:.0%}.")


@RULES.add("new weights", "Create the model in build, and set no seed there: each run has its own.")
def _new_weights(subject: Subject) -> None:
    outputs = []
    for seed in 1, 2:
        with seeded(seed, CPU):
            outputs.append(_untrained(subject, ordinary())(_data(subject, ordinary())))
    require(not torch.equal(*outputs), "Two seeds start from the same weights.")


@RULES.add("repeatable")
def _repeatable(subject: Subject) -> None:
    model, data = _trained(subject, ordinary()), _data(subject, ordinary())
    require_close(model(data), model(data), "Two passes in eval mode differ")
    require_close(model(data), _logits(subject, ordinary()), "Two trainings with one seed differ")


@RULES.add("inputs untouched")
def _inputs_untouched(subject: Subject) -> None:
    _logits(subject, sample := ordinary())
    samples.require_untouched(sample)


@RULES.add("other graphs", "Keep nothing of the graph on the model, as PyG's cached=True does.")
def _other_graphs(subject: Subject) -> None:
    model, fresh = _trained(subject, ordinary()), _untrained(subject, ordinary())
    fresh.load_state_dict(model.state_dict())
    samples.require_same_after_loading(lambda each, sample: each(_data(subject, sample)), model, fresh)


def _require_finite_on(subject: Subject, sample: Sample) -> None:
    require_finite(_logits(subject, sample), "Its output")


samples.add_rules_for_odd_graphs(RULES, _require_finite_on)
