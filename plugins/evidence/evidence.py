"""Evidence: the classifier's logits, weighed against the known labels around each node and of nodes like it.

    u = ln p + sum_c (w_c + v_c d) e_c,    q = t softmax(u) + (1 - t) p

p is temperature scaling's result, e_0 = ln p, the other e_c are the sources' columns, d is the log degree.
t is the probability that the evidence beats p at all. No e_c depends on the node's own label.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, Problem, Shapes
from calkit_plugins.evidence.keep_predictions import fit_tie, keep_answers
from calkit_plugins.evidence.stacking import Group, blend, floored, stack
from calkit_plugins.sources.catalog import SOURCES, Source
from calkit_plugins.sources.known_labels import KnownLabels

_ENOUGH_ENTRIES = 1 << 20  # rows times classes; more would hardly move some twenty weights


class Weighing(torch.nn.Module):
    """Its state is a few dozen numbers. The sources read the labels that are known where it is applied."""

    temperature: Tensor
    weight: Tensor  # w
    slope: Tensor  # v
    degrees: Tensor  # the least, mean and largest log degree among the fitted rows
    trust: Tensor  # t
    coverage: Tensor  # the share of nodes whose labels were known
    tie: Tensor

    def __init__(self, sources: list[Source], rerank: bool) -> None:
        super().__init__()
        self.sources, self.rerank = sources, rerank
        columns = 1 + sum(source.count for source in sources)
        self.register_buffer("temperature", torch.ones(()))
        sizes = {
            "weight": [columns],
            "slope": [columns],
            "degrees": [3],
            "trust": [],
            "coverage": [],
            "tie": [],
        }
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self, batch: Batch) -> Tensor:
        if not self.sources:
            return batch.logits / self.temperature
        scene, answer = KnownLabels(batch, self.temperature), batch.logits.argmax(1, keepdim=True)
        posterior = self.posterior(scene, self.columns(scene))
        batch.details["confidence"] = posterior.gather(1, answer)[:, 0].exp()
        return posterior if self.rerank else keep_answers(posterior, answer, self.tie * self.support(scene))

    def columns(self, scene: KnownLabels) -> Iterator[Tensor]:
        return chain([floored(scene.log_probs)], *(source.columns(scene) for source in self.sources))

    def degree(self, scene: KnownLabels) -> Tensor:
        low, mean, high = self.degrees
        return scene.batch.take(scene.degree).log1p().clamp(low, high) - mean

    def support(self, scene: KnownLabels) -> Tensor:
        """The weights suit the labels they were fitted with. Below half as many, this falls from 1 to 0."""
        return torch.where(2 * scene.coverage < self.coverage, 2 * scene.coverage / self.coverage, 1)

    def posterior(self, scene: KnownLabels, columns: Iterator[Tensor]) -> Tensor:
        """ln q."""
        logits, degree = scene.log_probs.clone(), self.degree(scene)
        for weight, slope, column in zip(self.weight, self.slope, columns, strict=True):
            logits.addcmul_(weight + slope * degree, column)
        return blend(logits, scene.log_probs, self.trust * self.support(scene))


class Evidence(calkit.Calibrator):
    """Weighs the logits against the known labels of neighbours and of similar nodes. It needs no tuning.

    With `rerank`, predictions may change. Without a graph it is temperature scaling.
    """

    rerank: bool = False
    sources: tuple[str, ...] = tuple(SOURCES)

    @property
    def keeps_predictions(self) -> bool:
        return not self.rerank

    def validate(self) -> None:
        for name in self.sources:
            if name not in SOURCES:
                raise calkit.InputError(
                    f"There is no source of evidence {name!r}.{calkit.suggest(name, SOURCES)} "
                    f"Use any of {', '.join(SOURCES)}."
                )

    def build(self, shapes: Shapes) -> torch.nn.Module:
        chosen = [source for name, source in SOURCES.items() if name in self.sources]
        usable = [source for source in chosen if shapes.features or not source.needs_features]
        return Weighing(usable if shapes.max_degree or shapes.features else [], self.rerank)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        if not context.has_graph:
            return super().memory_needed(shapes, context)
        dense = shapes.features if isinstance(context.graph.features, Tensor) else 0
        per_node = 12 * shapes.classes + dense + 600 * bool(shapes.features)
        return 4.0 * (
            len(context.logits) * per_node + 6 * shapes.classes**2 + 4 * shapes.features * shapes.classes
        )

    def solve(self, module: Weighing, problem: Problem) -> None:
        module.temperature.copy_(self.delegate("ts", problem).temperature.detach())
        if not module.sources:
            return
        rows, classes = problem.calibration, problem.context.logits.shape[1]
        rows = rows[torch.randperm(len(rows))[: max(_ENOUGH_ENTRIES // classes, 1000)].sort().values]
        scene = KnownLabels(problem.batch(rows), module.temperature)
        columns, degree = list(module.columns(scene)), scene.degree[rows].log1p()
        module.degrees.copy_(torch.stack([degree.min(), degree.mean(), degree.max()]))
        module.coverage.copy_(scene.coverage.min())
        _fit_weights(module, scene, columns, problem.labels[rows])
        answer = scene.batch.logits.argmax(1, keepdim=True)
        module.tie.fill_(fit_tie(module.posterior(scene, iter(columns)), answer))


def _fit_weights(module: Weighing, scene: KnownLabels, columns: list[Tensor], labels: Tensor) -> None:
    """Besides its own weight, each column has a part in a consensus, whose one weight few rows can settle.

    Leaving a label out of a model tilts the model against that label. A negative weight could turn this into
    a view of the label, so fitted sources get none, and no slope.
    """
    kinds = [False, *(source.fitted for source in module.sources for _ in range(source.count))]
    fitted, plain = ([c for c, kind in enumerate(kinds) if kind == wanted] for wanted in (True, False))
    shares = module.weight.new_tensor([-0.5] + [1 / (len(columns) - 1)] * (len(columns) - 1))
    degree = module.degree(scene)
    groups = [
        Group([columns[c] for c in plain], spread=0.25),
        Group([columns[c] for c in fitted], spread=0.25, signed=False),
        Group([torch.stack(columns, dim=2) @ shares], spread=1.0, signed=False),
        Group([degree * columns[c] for c in plain], spread=0.08),
    ]
    weights, trust = stack(scene.log_probs, groups, labels)
    module.weight[plain], module.weight[fitted], consensus, module.slope[plain] = weights
    module.weight += consensus * shares
    module.trust.copy_(trust)


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"evidence": Evidence}
