"""The decision rules of an experiment, on top of a cell's fitted calibrator."""

import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples
from calkit.experiment.config import NO_SHIFT
from calkit.experiment.run import Run, Test
from calkit.experiment.store import Record
from calkit.rules.holding_out import split
from calkit.rules.rule import Rule

MOST_HELD_OUT = 1000


class Deciding:
    """Some test items set the thresholds, and the others are scored.

    The calibration items would not do, since the classifier was stopped early on them.
    """

    def __init__(self, run: Run, model: Calibrator, logits: Tensor) -> None:
        train, calibration, test = run.split
        order = torch.randperm(len(test), generator=torch.Generator().manual_seed(run.seed))
        self.run, self.held = run, test[order[: min(len(test) // 2, MOST_HELD_OUT)]].sort().values
        plain, labelled = run.tests[NO_SHIFT], torch.cat([calibration, self.held])
        self.examples = Examples.of(
            run.task, plain.graph, logits, None, run.labels, labelled, train, None, plain.pairs
        )
        self.rules = {spec: self._fitted(spec, model) for spec in run.config.rules}

    def _fitted(self, spec: str, model: Calibrator) -> Rule:
        rule: Rule = self.run.registry.create("rule", spec)
        rule.calibrator = model
        parts = split(self.examples, self.held.to(self.run.device), rule.hold_out, rule.per_class, rule.seed)
        return rule.fit_thresholds(self.examples, *parts, self._groups(rule))

    def _groups(self, rule: Rule) -> list[str] | None:
        return self.run.source.groups if rule.needs_groups else None

    def results(self, test: Test, logits: Tensor) -> dict[str, Record]:
        items, context = test.items, {"pairs": test.pairs}
        if test.graph is not None and test.pairs is None:
            context = {"train": self.examples.train, "known": self.examples.labels}
        if test.graph is not None or test.data is self.run.data:
            items = items[~torch.isin(items, self.held)]
        return {
            spec: rule.apply(test.graph, logits, groups=self._groups(rule), **context).results(
                test.data.labels, nodes=items, groups=self.run.source.groups
            )
            for spec, rule in self.rules.items()
        }
