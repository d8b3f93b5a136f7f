"""Tests known labels, edges and features against the classifier's predictions, and what the fit saw."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from calkit import InputError
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.known_labels import KnownLabels, fixed_draws

_ENOUGH_ENTRIES, _ENOUGH_ROWS = 1 << 17, 2000  # rows times classes, for a test
_SURE = 4  # standard errors, before labels are called wrong
_WRONG_BELOW = 0.5  # of the way from chance to the agreement that the classifier's confidence promises
_LOPSIDED = 1.2  # how many times as often one class must surely be labelled as another
_COUNT_MARGIN = 1.25  # 2.5 standard errors of a count's square root
_MISCOUNT = 0.08  # of all nodes: by so many a classifier may misjudge the size of a class
_NO_SUPPORT, _FULL_SUPPORT = 0.5, 0.8  # a column's agreement, as a share of that in the fit
_FLAT = 1e-5  # the usual entry of a column that has no content
_DRIFT = 0.05  # by how much a correlation may change when a graph grows
_WEAKEST = 0.1  # a correlation below it in the fit is not tested


class Agreement:
    """How each column correlates with the classifier's probabilities, and with the known labels."""

    def __init__(self, data: KnownLabels) -> None:
        known, classes = data.batch.take(data.known), data.classes
        rows = torch.arange(len(known), device=known.device)
        scored = (rows if data.batch.rows is None else data.batch.rows) < data.batch.graph.num_scored
        self.rows = _some(rows[scored], classes), _some(rows[known >= 0], classes)
        targets = data.at_rows(data.probs)[self.rows[0]], one_hot(known[self.rows[1]], classes).float()
        self.targets = [_direction(target) for target in targets]
        self.found: dict[int, Tensor] = {}

    def record(self, place: int, blocks: Iterable[Tensor]) -> None:
        """Takes the column at that place, in consecutive blocks of rows."""
        start, picked = 0, [torch.empty_like(target) for target in self.targets]
        for block in blocks:
            ends = self.rows[0].new_tensor([start, start + len(block)])
            for rows, table in zip(self.rows, picked, strict=True):
                inside = slice(*torch.searchsorted(rows, ends).tolist())
                table[inside] = block.index_select(0, rows[inside] - start)
            start += len(block)
        pairs = zip(picked, self.targets, strict=True)
        self.found[place] = torch.stack([(_direction(table) * target).sum() for table, target in pairs])

    def bounds(self) -> tuple[Tensor, Tensor]:
        """[sources' columns, 2]: the correlations, less and plus two standard errors."""
        found = torch.stack([self.found[place] for place in range(1, len(self.found))])
        margin = 2 * (1 - found**2) / found.new_tensor([len(rows) for rows in self.rows]).sqrt()
        # A flat column, as diffusion gives on a dense graph, says nothing and so cannot disagree.
        return (found - margin).nan_to_num(0, neginf=0), (found + margin).nan_to_num(1, posinf=1)


def _some(rows: Tensor, classes: int) -> Tensor:
    count = max(_ENOUGH_ENTRIES // classes, _ENOUGH_ROWS)
    if len(rows) <= count:
        return rows
    return rows[torch.randint(len(rows), (count,), generator=fixed_draws()).to(rows.device)].sort().values


def _direction(table: Tensor) -> Tensor:
    """Without what all rows or all classes share, and of length 1. NaN if nothing but rounding is left."""
    table = table - table.mean(1, keepdim=True)
    table = table - table.mean(0)
    return table / table.norm().where(table.norm() > _FLAT * table.numel() ** 0.5, torch.nan)


class InputChecks(torch.nn.Module):
    """What the fit saw. Where that is all 0, nothing is compared with it. Warnings are added to `doubts`."""

    counts: Tensor  # [K]: known labels
    chance: Tensor  # [K]: a class's mean probability at any node
    typical: Tensor  # [K]: and at a node of that class
    agreement: Tensor  # [columns, 2]: lower bounds
    doubtful: Tensor  # whether the fit's own labels would be called wrong

    def __init__(self, classes: int, reads_labels: list[bool]) -> None:
        super().__init__()
        self.reads_labels = reads_labels
        for name in ("counts", "chance", "typical"):
            self.register_buffer(name, torch.zeros(classes))
        self.register_buffer("agreement", torch.zeros(len(reads_labels), 2))
        self.register_buffer("doubtful", torch.zeros(()))

    def remember(self, data: KnownLabels, agreement: Agreement) -> None:
        self.counts.copy_(data.counts)
        self.chance.copy_(data.usual)
        squares = Rowwise(lambda probs: probs.square().sum(0), data.probs).summed() / len(data.known)
        self.typical.copy_(squares / self.chance.clamp(min=1e-30))
        self.agreement.copy_(agreement.bounds()[0])
        self.doubtful.fill_(self._cannot_be_right(data))

    def screened(self, data: KnownLabels, doubts: list[str]) -> KnownLabels:
        """Refuses labels that cannot be right, and thins lopsided ones to the class shares of the fit."""
        if not any(self.reads_labels):
            return data
        if not self.doubtful and self._cannot_be_right(data):
            raise InputError(f"The known labels cannot be right. {_likely_cause(data)}")
        kept = self._shares_to_keep(data.counts)
        if kept is None:
            return data
        draws = torch.rand(len(data.known), generator=fixed_draws()).to(kept.device)
        thinned = replace(data, given=data.known.where(draws < kept[data.known], -1))
        doubts.append(
            f"The known labels have other class shares than those that evidence was fitted with, so it uses "
            f"{int(thinned.counts.sum()):,} of the {int(data.counts.sum()):,}. Labels of a random sample of "
            "nodes would gain more."
        )
        return thinned

    def _cannot_be_right(self, data: KnownLabels) -> bool:
        rows = _some(data.labelled, len(self.counts))
        return len(rows) > 0 and (_unrelated(data.probs[rows], data.known[rows]) or self._is_padded(data))

    def _is_padded(self, data: KnownLabels) -> bool:
        """Whether a class has more labels than the graph has nodes of it, and they look like any node."""
        counts = data.counts.clamp(min=1)
        mean, square = Rowwise(_own_moments, data.probs, data.labels).summed(data.labelled) / counts
        error = ((square - mean**2).clamp(min=0) / counts).sqrt()
        unlike = mean + _SURE / 2 * error < self.chance.lerp(self.typical, _WRONG_BELOW)
        nodes = data.batch.graph.num_scored
        most = ((data.usual * nodes).sqrt() + _COUNT_MARGIN) ** 2 + _MISCOUNT * nodes
        return bool((unlike & (data.counts > most)).any())

    def _shares_to_keep(self, counts: Tensor) -> Tensor | None:
        """[K]; None unless some class is surely labelled far more often than another, relative to the fit."""
        now, then = counts.sqrt(), self.counts.sqrt()
        most = ((now + _COUNT_MARGIN) / (then - _COUNT_MARGIN).clamp(min=0)) ** 2
        least = ((now - _COUNT_MARGIN).clamp(min=0) / (then + _COUNT_MARGIN)) ** 2
        if not least.max() > _LOPSIDED * most.min():
            return None
        rates = counts / self.counts.clamp(min=1)
        return (rates[most.argmin()] / rates).nan_to_num(1)

    def support(self, agreement: Agreement, coverage: Tensor, doubts: list[str]) -> tuple[float, float]:
        """From 0 to 1: how far all sources agree as they did in the fit, and how far the label-free ones do.

        `coverage` is the share of known labels relative to the fit's. With fewer, sources agree less.
        """
        reads = torch.tensor(self.reads_labels, device=coverage.device)
        expected = self.agreement * torch.where(reads, coverage.sqrt(), 1)[:, None]
        ratio = torch.where(expected > _WEAKEST, (agreement.bounds()[1] + _DRIFT) / expected, 1)
        each = ((ratio - _NO_SUPPORT) / (_FULL_SUPPORT - _NO_SUPPORT)).clamp(0, 1)
        overall, label_free = float(each.min()), float(each[:, 0].where(~reads, 1).min())
        if overall < 0.5:
            doubts.append(
                f"The {'edges' if label_free < 0.5 else 'features, edges or known labels'} agree far less "
                "with the logits than when evidence was fitted, so it hardly uses them. "
                "Check that they have the same order of nodes as the logits."
            )
        return overall, label_free


def _own_moments(probs: Tensor, labels: Tensor) -> Tensor:
    own = probs * labels
    return torch.stack([own.sum(0), own.square_().sum(0)])


def _unrelated(probs: Tensor, labels: Tensor) -> bool:
    """Whether the labels have surely far less probability than they should, and little more than by chance.

    Right labels may have been chosen by class or by score, so each class is first scaled to its count here.
    """
    counts = one_hot(labels, probs.shape[1]).sum(0)
    expected = probs + 1e-6
    for _ in range(20):
        expected *= counts / expected.sum(0).clamp(min=1e-30)
        expected /= expected.sum(1, keepdim=True)
    means = (expected * probs).sum(1)
    error = math.sqrt(max(float((expected * probs**2).sum() - means.square().sum()), 1))
    chance, observed = (counts * probs.mean(0)).sum(), probs.gather(1, labels[:, None]).sum()
    return bool(observed + _SURE * error < chance.lerp(means.sum(), _WRONG_BELOW))


def _likely_cause(data: KnownLabels) -> str:
    known = data.batch.context.known[: data.batch.graph.num_scored]
    remedy = "Pass each node's class, with -1 where it is unknown."
    if (known >= 0).all() and known.max() <= 1:
        return f"Every node has a 0 or a 1: is it a mask, or is unknown written as 0? {remedy}"
    commonest = int(data.counts.argmax())
    if data.counts[commonest] > 2 * data.usual[commonest] * len(known):
        return f"Far too many nodes have the class {commonest}: is unknown written as {commonest}? {remedy}"
    return (
        "They have next to nothing to do with the classifier's predictions. Check that they have the same "
        "order of rows as the logits, and the same numbers for the classes."
    )
