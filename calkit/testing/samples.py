"""The small graphs that plugins are checked on. Each call makes new tensors."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.context import Context
from calkit.testing.probes import require, require_close, trying
from calkit.testing.rules import CPU, Rules, Subject
from calkit.utils.torch_state import seeded

NODES, CLASSES, FEATURES = 360, 5, 7
TRAIN, CALIBRATION, TEST = slice(0, 60), slice(60, 240), slice(240, NODES)


@dataclass
class Sample:
    graph: Graph
    logits: Tensor
    labels: Tensor

    @property
    def nodes(self) -> dict[str, Any]:
        """As `fit` takes them."""
        return {"train": torch.arange(NODES)[TRAIN], "calibration": torch.arange(NODES)[CALIBRATION]}

    def context(self) -> Context:
        known = self.labels.clone()
        known[TEST] = -1
        return Context(self.graph, self.logits, self.nodes["train"], known)

    def tensors(self) -> dict[str, Tensor]:
        graph = self.graph
        parts = ("features", "edge_index", "in_degree", "out_degree")
        return {"the logits": self.logits, "the labels": self.labels} | {
            f"graph.{name}": getattr(graph, name) for name in parts
        }


Check = Callable[[Subject, Sample], None]


def ordinary(seed: int = 0) -> Sample:
    """Directed, with uneven degrees. The logits are overconfident and favour class 0, so fitting has work."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (NODES,), generator=generator)
    pairs = (NODES * torch.rand(2, 12 * NODES, generator=generator) ** 2).long()
    pairs = torch.randperm(NODES, generator=generator)[pairs]
    kept = (labels[pairs[0]] == labels[pairs[1]]) | (torch.rand(pairs.shape[1], generator=generator) < 0.1)
    features = torch.eye(FEATURES)[labels] + torch.randn(NODES, FEATURES, generator=generator)
    hints = 1.5 * torch.eye(CLASSES)[labels] + torch.randn(NODES, CLASSES, generator=generator)
    return Sample(Graph(pairs[:, kept], NODES, features), 3 * (hints + torch.eye(CLASSES)[0]), labels)


def with_extreme_logits() -> Sample:
    sample = ordinary()
    sample.logits[0::10] = 0
    sample.logits[1::10] = 3
    sample.logits[2::10] *= 40
    return sample


def _with_sparse_features() -> Sample:
    sample = ordinary()
    features = sample.tensors()["graph.features"]
    return replace(sample, graph=sample.graph.with_features(features * (features > 1)))


def _with_odd_graphs() -> dict[str, Sample]:
    sample = ordinary()
    edges, features = sample.graph.edge_index, sample.graph.features
    star = torch.stack([torch.zeros(NODES, dtype=torch.int64), torch.arange(NODES)])
    graphs = {
        "isolated nodes": Graph(edges[:, (edges % 4 > 0).all(0)], NODES, features, self_loops=False),
        "no edges but its self loops": Graph(edges[:, :0], NODES, features),
        "one hub": Graph(star, NODES, features, undirected=True),
    }
    return {f"a graph with {name}": replace(sample, graph=graph) for name, graph in graphs.items()}


def add_rules_for_odd_inputs(rules: Rules, require_finite_on: Check) -> None:
    rules.add("finite")(
        partial(_check_each, require_finite_on, lambda: {"equal and extreme logits": with_extreme_logits()})
    )
    add_rules_for_odd_graphs(rules, require_finite_on)


def add_rules_for_odd_graphs(rules: Rules, require_finite_on: Check) -> None:
    check = partial(_check_each, require_finite_on)
    rules.add("isolated nodes")(partial(check, _with_odd_graphs))
    rules.add("sparse features")(partial(check, lambda: {"sparse features": _with_sparse_features()}))


def _check_each(check: Check, samples: Callable[[], dict[str, Sample]], subject: Subject) -> None:
    for case, sample in samples().items():
        with trying(case):
            check(subject, sample)


def require_untouched(used: Sample) -> None:
    fresh = ordinary().tensors()
    changed = [name for name, tensor in used.tensors().items() if not torch.equal(tensor, fresh[name])]
    require(not changed, f"It changed {' and '.join(changed)}.")


def require_same_after_loading(output: Callable[[Any, Sample], Tensor], used: Any, loaded: Any) -> None:
    """Another graph comes first, so that whatever `used` has kept of the fitted one shows."""

    def compare(seed: int, where: str) -> None:
        outputs = []
        for each in used, loaded:
            with seeded(1, CPU):
                outputs.append(output(each, ordinary(seed)))
        require_close(outputs[0], outputs[1], f"On {where}, the loaded copy's output differs")

    with suppress(InputError):  # it may refuse a graph that it was not fitted on
        compare(1, "another graph")
    compare(0, "the fitted graph")
