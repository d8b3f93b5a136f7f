"""The module of `evidence` for nodes: its pass over a graph, and its last hop for new nodes."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import calkit
from calkit import Batch, NewNodes
from calkit_plugins.evidence.input_checks import Agreement, InputChecks
from calkit_plugins.evidence.keep_predictions import keep_answers
from calkit_plugins.evidence.refinement import Refinement
from calkit_plugins.evidence.remembering import remembered
from calkit_plugins.evidence.stacking import blend, floored
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.catalog import Source
from calkit_plugins.sources.known_labels import KnownLabels, rescaled
from calkit_plugins.sources.newcomers import Newcomers, keep_nodes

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
        for rows, part in zip(results.blocks(), results.parts(), strict=True):
            out[rows], confidence[rows] = part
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

        def add(place: int, column: Rowwise) -> Iterator[Tensor]:
            """Yields each block too, since a model's rows cost too much to be computed again."""
            for rows in column.blocks():
                block = column[rows]
                logits[rows].addcmul_(self.weight[place] + self.slope[place] * degree[rows], block)
                yield block

        def add_all(first: int, source: Source) -> None:
            for place, column in enumerate(source.columns(data), first):
                agreement.record(place, add(place, column))
                free.extend([] if source.reads_labels else [column])

        agreement.record(0, add(0, Rowwise(floored, data.at_rows(data.all_log_probs))))
        firsts = accumulate((source.count for source in self.sources), initial=1)
        turns = sorted(zip(firsts, self.sources, strict=False), key=lambda turn: not turn[1].reads_labels)
        for first, source in calkit.progress(turns, "Applying evidence", show=is_long(data)):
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


def is_long(data: KnownLabels) -> bool:
    return len(data.known) * (data.classes + _FEATURE_WORK) > _LONG_WORK


def _fill_in_later_buffers(module: Weighing, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Older files lack b, w0, t0, room, the checks or the refinement. At 0, none of those has any effect."""
    for name, zeros in module.state_dict().items():
        if name not in ("temperature", "weight", "slope", "degrees", "trust", "coverage", "tie"):
            state.setdefault(prefix + name, zeros)
