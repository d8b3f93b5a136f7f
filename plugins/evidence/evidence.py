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

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Batch, Context, NewNodes, Problem, Shapes
from calkit_plugins.evidence.input_checks import Agreement, InputChecks
from calkit_plugins.evidence.keep_predictions import ROOM, fit_tie, keep_answers
from calkit_plugins.evidence.links import MOST_CLASSES, PairWeighing
from calkit_plugins.evidence.refinement import Refinement
from calkit_plugins.evidence.remembering import remembered
from calkit_plugins.evidence.rescaling import fit_rescaling
from calkit_plugins.evidence.stacking import Group, Targets, blend, floored, stack
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.catalog import SOURCES, Source
from calkit_plugins.sources.known_labels import KnownLabels, rescaled
from calkit_plugins.sources.newcomers import Newcomers, keep_nodes
from calkit_plugins.sources.relations import by_relation

_ENOUGH_ENTRIES, _ENOUGH_ROWS = 1 << 20, 1000  # more rows times classes would hardly move some twenty weights
# First guesses at the size of a column's weight, of its change with the log degree, and of the shared weight.
_WEIGHT_SIZE, _SLOPE_SIZE, _SHARED_SIZE = 0.25, 0.08, 1.0
# A pass takes seconds from about so many nodes times classes, where the features count as so many classes.
_LONG_WORK, _FEATURE_WORK = 10**7, 40


class Weighing(torch.nn.Module):
    """Its state is a few numbers for each column and class. It holds no labels."""

    temperature: Tensor  # T
    bias: Tensor  # b
    free_weight: Tensor  # w0
    free_trust: Tensor  # t0
    weight: Tensor  # w
    slope: Tensor  # v
    trust: Tensor  # t
    degrees: Tensor  # the least, mean and largest log degree among the fitted rows
    coverage: Tensor  # the share of nodes whose labels were known
    tie: Tensor  # see keep_answers
    room: Tensor  # likewise

    def __init__(self, sources: list[Source], classes: int, rerank: bool) -> None:
        super().__init__()
        self.sources, self.rerank = sources, rerank
        label_free = [source for source in sources if not source.reads_labels]
        columns, free = (1 + sum(source.count for source in each) for each in (sources, label_free))
        self.register_buffer("temperature", torch.ones(()))
        sizes = {"bias": classes, "free_weight": free, "weight": columns, "slope": columns, "degrees": 3}
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))
        for name in ("free_trust", "trust", "coverage", "tie", "room"):
            self.register_buffer(name, torch.zeros(()))
        self.checks = InputChecks(classes, [s.reads_labels for s in sources for _ in range(s.count)])
        self.refinement = Refinement(classes)
        self.register_load_state_dict_pre_hook(_fill_in_later_buffers)

    def forward(self, batch: Batch) -> Tensor:
        """A pass over a whole graph is remembered until one with other inputs."""
        if self.sources and batch.rows is None and batch.kept is None:
            out, confidence, doubts = remembered(self, batch, self._pass)
            out, confidence = out.clone(), confidence.clone()
        else:
            out, confidence, doubts = self._pass(batch)
        for doubt in doubts:
            warnings.warn(doubt, calkit.CalibrationWarning, stacklevel=2)
        batch.details["confidence"] = confidence
        return out

    def _pass(self, batch: Batch) -> tuple[Tensor, Tensor, list[str]]:
        """In blocks of rows, and one source at a time, so that few tables are whole at once."""
        data = KnownLabels(batch, self.temperature, self.bias)
        doubts: list[str] = []
        out, posterior, support = self._posterior(data, doubts) if self.sources else self._rescaled(data)
        results, confidence = (
            Rowwise(self._concluded, posterior, batch.logits, support),
            out.new_empty(batch.size),
        )
        for rows in results.blocks():
            out[rows], confidence[rows] = results[rows]
        return out, confidence, doubts

    def at_new_nodes(self, new: NewNodes) -> Tensor:
        log_probs, support = rescaled(self.temperature, self.bias, new.logits), new.kept["support"]
        joined = Newcomers(new, log_probs)
        scores = [column for source in self.sources for column in source.at_new(joined)]
        logits, free = self.weighed(log_probs, joined.degree, scores), self.label_free(scores)
        posterior = self._blended(new.kept["edge_support"], logits, support, log_probs, *free)
        out, new.details["confidence"] = self._concluded(posterior, new.logits, support)
        return out

    def _rescaled(self, data: KnownLabels) -> tuple[Tensor, Rowwise, Tensor]:
        logits = data.batch.logits
        return torch.empty_like(logits), data.at_rows(data.all_log_probs), logits.new_ones(len(logits), 1)

    def _posterior(self, data: KnownLabels, doubts: list[str]) -> tuple[Tensor, Rowwise, Tensor]:
        """A table that may be overwritten; ln q; and [rows, 1], the factor by which t fell."""
        # A file without label counts is from a fit that took copies for separate nodes.
        data = self.checks.screened(data.without_copies() if self.checks.counts.any() else data, doubts)
        agreement = Agreement(data)
        logits, free = self._weighed_in_turn(data, agreement)
        # The weights suit the labels that they were fitted with. Below half as many, they count less.
        relative = (data.coverage / self.coverage).nan_to_num(1).clamp(max=1)
        for_labels, for_edges = self.checks.support(agreement, relative.mean(), doubts)
        support, edge_support = (2 * relative).clamp(max=1) * for_labels, logits.new_tensor(for_edges)
        keep_nodes(data)
        data.batch.keep(support=support.max(), edge_support=edge_support)
        log_probs = data.at_rows(data.all_log_probs)
        return (
            logits,
            Rowwise(partial(self._blended, edge_support), logits, support, log_probs, *free),
            support,
        )

    def _weighed_in_turn(self, data: KnownLabels, agreement: Agreement) -> tuple[Tensor, list[Rowwise]]:
        """The logits of q's first term, and the columns that q0 needs. Those stay, so they come last."""
        logits, degree, free = data.all_log_probs.filled(data.batch.rows), self.degree(data), []

        def add(place: int, column: Rowwise) -> None:
            agreement.record(place, column)
            weights = self.weight[place], self.slope[place]
            Rowwise(partial(_plus, *weights), logits, degree, column).filled(out=logits)

        def add_all(first: int, source: Source) -> None:
            for place, column in enumerate(source.columns(data), first):
                # A model's rows cost too much to be computed again for the test of agreement.
                add(place, column.whole() if source.fitted else column)
                free.extend([] if source.reads_labels else [column])

        add(0, Rowwise(floored, data.at_rows(data.all_log_probs)))
        firsts = accumulate((source.count for source in self.sources), initial=1)
        turns = sorted(zip(firsts, self.sources, strict=False), key=lambda turn: not turn[1].reads_labels)
        is_long = len(data.known) * (data.classes + _FEATURE_WORK) > _LONG_WORK
        for first, source in calkit.progress(turns, "Weighing the evidence", show=is_long):
            add_all(first, source)
        return logits, free

    def _blended(
        self, edge_support: Tensor, logits: Tensor, support: Tensor, log_probs: Tensor, *free: Tensor
    ) -> Tensor:
        """ln q."""
        fallback = self.fallback(log_probs, free, edge_support)
        return self.refinement(blend(logits, fallback, self.trust * support), support)

    def _concluded(self, posterior: Tensor, logits: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the probability of the classifier's answer."""
        answer = logits.argmax(1, keepdim=True)
        confidence = posterior.gather(1, answer)[:, 0].exp()
        out = posterior if self.rerank else keep_answers(posterior, answer, self.tie * support, self.room)
        return out, confidence

    def weighed(self, log_probs: Tensor, degree: Tensor, scores: Sequence[Tensor]) -> Tensor:
        """The logits of q's first term, for so few rows that all their columns are at hand."""
        weights = torch.addcmul(self.weight, self.slope, self.centred_degree(degree))
        return log_probs + (weights[:, :, None] * torch.stack([floored(log_probs), *scores], 1)).sum(1)

    def label_free(self, scores: Sequence[Tensor]) -> list[Tensor]:
        return [column for column, reads in zip(scores, self.checks.reads_labels, strict=True) if not reads]

    def fallback(self, log_probs: Tensor, free: Sequence[Tensor], support: Tensor | float = 1.0) -> Tensor:
        """ln q0."""
        logits = log_probs.clone()
        for weight, column in zip(self.free_weight, [floored(log_probs), *free], strict=True):
            logits.addcmul_(weight, column)
        return blend(logits, log_probs, self.free_trust * support)

    def degree(self, data: KnownLabels) -> Tensor:
        return self.centred_degree(data.batch.take(data.degree))

    def centred_degree(self, degree: Tensor) -> Tensor:
        low, mean, high = self.degrees
        return degree.log1p().clamp_(low, high).sub_(mean)


def _plus(weight: Tensor, slope: Tensor, logits: Tensor, degree: Tensor, column: Tensor) -> Tensor:
    return logits.addcmul(weight + slope * degree, column)


def _fill_in_later_buffers(module: Weighing, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Older files lack b, w0, t0, room, the checks or the refinement. At 0, none of those has any effect."""
    for name, zeros in module.state_dict().items():
        if name not in ("temperature", "weight", "slope", "degrees", "trust", "coverage", "tie"):
            state.setdefault(prefix + name, zeros)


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
    scores = [column.filled() for source in module.sources for column in source.columns(data)]
    columns = [floored(data.log_probs), *scores]
    for place, column in enumerate(columns):
        agreement.record(place, column)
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
