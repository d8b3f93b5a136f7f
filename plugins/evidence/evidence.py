"""Evidence: the classifier's logits z, weighed against the known labels of nearby and similar nodes.

    p  = softmax(z / T + b)                                     a temperature, and a shift for each class
    q0 = t0 softmax(ln p + sum_c w0_c e_c) + (1 - t0) p         over the columns that read no labels
    q  = t softmax(ln p + sum_c (w_c + v_c d) e_c) + (1 - t) q0    over all columns

The columns e_c are ln p and the scores of the sources (sources/catalog.py); none depends on the node's own
label. d is the log degree. All weights are fitted under normal priors of estimated widths (stacking.py), and
each t is the probability that its model beats p at all. T and b move from 1 and 0 by such a probability too.

Where it is applied, the inputs are tested first (input_checks.py). Lopsided labels are thinned, t falls
if few labels are known, and t and t0 fall if the sources no longer agree with the classifier and the labels.
The result is q, after a last correction for each class where the labels call for one (refinement.py). With
rerank=false it is the nearest distribution with the classifier's answer on top.
"""

from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Context, Problem, Shapes
from calkit_plugins.evidence.input_checks import Agreement
from calkit_plugins.evidence.keep_predictions import ROOM, fit_tie
from calkit_plugins.evidence.links import MOST_CLASSES, PairWeighing
from calkit_plugins.evidence.rescaling import fit_rescaling
from calkit_plugins.evidence.stacking import Group, Targets, blend, floored, stack
from calkit_plugins.evidence.weighing import Weighing, is_long
from calkit_plugins.sources.catalog import SOURCES
from calkit_plugins.sources.known_labels import KnownLabels
from calkit_plugins.sources.relations import by_relation

_ENOUGH_ENTRIES, _ENOUGH_ROWS = 1 << 20, 1000  # more rows times classes would hardly move some twenty weights
# First guesses at the size of a column's weight, of its change with the log degree, and of the shared weight.
_WEIGHT_SIZE, _SLOPE_SIZE, _SHARED_SIZE = 0.25, 0.08, 1.0


class Evidence(calkit.Calibrator):
    """Weighs the logits against the known labels of neighbours and of similar nodes. It needs no tuning.

    Predictions may change, unless `rerank` is false. Without a graph it fits a temperature and class shifts.
    """

    rerank: bool = True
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
        usable += by_relation(shapes.relations) if "two_hops" in self.sources else []
        usable = usable if shapes.max_degree or shapes.features else []
        if shapes.pairs and usable:
            return PairWeighing(shapes.classes, any(source.needs_features for source in usable), self.rerank)
        return Weighing(usable, shapes.classes, self.rerank)

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        """What a fit keeps: ten tables like the logits, the features' components, and the tables by class."""
        if shapes.pairs and shapes.max_degree:
            return 4.0 * len(context.logits) * (8 * shapes.classes + 40)  # and the heuristics, with copies
        if not context.has_graph:
            return super().memory_needed(shapes, context)
        per_node = 10 * shapes.classes + 200 * bool(shapes.features)
        return 4.0 * (
            len(context.logits) * per_node + 6 * shapes.classes**2 + 4 * shapes.features * shapes.classes
        )

    def solve(self, module: Weighing | PairWeighing, problem: Problem) -> None:
        on_nodes = isinstance(module, Weighing) and bool(module.sources)
        problem = problem.without_copies() if on_nodes else problem
        rows, classes = problem.calibration, problem.context.logits.shape[1]
        # A pair's heuristics have a column for each of several classes.
        width = classes if isinstance(module, Weighing) else classes * min(classes, MOST_CLASSES)
        rows = rows[torch.randperm(len(rows))[: max(_ENOUGH_ENTRIES // width, _ENOUGH_ROWS)].sort().values]
        batch, targets = problem.batch(rows), Targets(problem.labels[rows], problem.weights_at(rows))
        # In a graph, a heavy node is still one observation, and the priors of so many weights must know it.
        targets = targets.effective() if on_nodes else targets
        temperature, bias = fit_rescaling(
            batch.logits, targets, self.delegate("ts", problem).temperature.item()
        )
        module.temperature.fill_(temperature)
        module.bias.copy_(bias)
        if isinstance(module, PairWeighing):
            posterior = module.fit(batch, targets.effective())
        else:
            data = KnownLabels(batch, module.temperature, module.bias, train=problem.train)
            posterior = _fit_weights(module, data.without_copies(), targets) if on_nodes else data.log_probs
        if not self.rerank:
            module.room.fill_(ROOM)
            module.tie.fill_(fit_tie(posterior, batch.logits.argmax(1, keepdim=True), targets))


def _fit_weights(module: Weighing, data: KnownLabels, targets: Targets) -> Tensor:
    """Fits q0 and q, and returns ln q."""
    agreement, degree = Agreement(data), data.batch.take(data.degree).log1p()
    sources = calkit.progress(module.sources, "Fitting evidence", show=is_long(data))
    scores = [column.filled() for source in sources for column in source.columns(data)]
    columns = [floored(data.log_probs), *scores]
    for place, column in enumerate(columns):
        agreement.record(place, [column])
    module.checks.remember(data, agreement)
    module.degrees.copy_(torch.stack([degree.min(), degree.mean(), degree.max()]))
    module.coverage.copy_(data.coverage.min())
    free = Group([columns[0], *module.label_free(scores)], _WEIGHT_SIZE)
    (module.free_weight[:],), module.free_trust[...] = stack(data.log_probs, [free], targets)
    _fit_all_columns(module, data, columns, targets)
    logits = module.weighed(data.log_probs, data.batch.take(data.degree), scores)
    posterior = blend(logits, module.fallback(data.log_probs, free.columns[1:]), module.trust)
    module.refinement.fit(posterior, targets)
    return module.refinement(posterior)


def _fit_all_columns(module: Weighing, data: KnownLabels, columns: list[Tensor], targets: Targets) -> None:
    """Also fits one weight shared by all columns, at the expense of ln p; it needs few rows.

    Leaving a label out of a model tilts the model against that label. A negative weight could turn this into
    a view of the label, so sources that are models get none, and no slope.
    """
    kinds = [False, *(source.fitted for source in module.sources for _ in range(source.count))]
    fitted, plain = ([c for c, kind in enumerate(kinds) if kind == wanted] for wanted in (True, False))
    shares = module.weight.new_tensor([-0.5] + [1 / (len(columns) - 1)] * (len(columns) - 1))
    degree = module.degree(data)
    groups = [
        Group([columns[c] for c in plain], _WEIGHT_SIZE),
        Group([columns[c] for c in fitted], _WEIGHT_SIZE, signed=False),
        Group([torch.stack(columns, dim=2) @ shares], _SHARED_SIZE, signed=False),
        Group([degree * columns[c] for c in plain], _SLOPE_SIZE),
    ]
    weights, module.trust[...] = stack(data.log_probs, groups, targets)
    module.weight[plain], module.weight[fitted], shared, module.slope[plain] = weights
    module.weight += shared * shares


@calkit.hookimpl
def calkit_calibrators() -> dict[str, Any]:
    return {"evidence": Evidence}
