import pytest
import torch
from torch.nn import Linear
from torch.nn.functional import dropout

import calkit
from calkit.classifiers import Network
from calkit.testing import ConformanceError, check_classifier
from calkit.testing.checking import RULES


class Sound(Network):
    def __init__(self, graph, classes):
        super().__init__()
        self.layer = Linear(graph.num_features, classes)

    def inputs(self, graph):
        return graph.features.to_dense()

    def logits(self, batch):
        return batch.take(self.layer(self.inputs(batch.graph)))


def changed(**methods):
    return type("Changed", (Sound,), methods)


def reading(inputs):
    return changed(inputs=lambda self, graph: inputs(graph, graph.features.to_dense()))


def seeded_inside(graph, classes):
    torch.manual_seed(0)
    return Sound(graph, classes)


BROKEN = {
    "runs": reading(lambda graph, x: x[:, 1:]),
    "shapes": lambda graph, classes: Sound(graph, classes + 1),
    "logits": changed(logits=lambda self, batch: Sound.logits(self, batch).softmax(1)),
    "learns": reading(lambda graph, x: 0 * x),
    "new weights": seeded_inside,
    "repeatable": reading(lambda graph, x: dropout(x, 0.1)),
    "inputs untouched": reading(lambda graph, x: x.clamp_(max=3)),
    "other graphs": changed(inputs=lambda self, graph: vars(self).setdefault("x", graph.features.to_dense())),
    "isolated nodes": reading(lambda graph, x: x / graph.in_degree[:, None]),
    "sparse features": changed(inputs=lambda self, graph: graph.features),
}


def check(build):
    check_classifier(type("Own", (calkit.Classifier,), {"build": lambda _, *given: build(*given)}), lr=0.1)


def test_every_rule_has_a_broken_classifier_and_a_sound_one_passes():
    assert list(BROKEN) == [rule.name for rule in RULES["classifier"]]
    check(Sound)


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_classifier_breaks_its_rule_alone(rule):
    with pytest.raises(ConformanceError) as caught:
        check(BROKEN[rule])
    assert [failure.rule for failure in caught.value.failures] == [rule]
