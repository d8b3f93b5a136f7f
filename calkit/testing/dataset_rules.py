"""The rules for datasets. They load the real data."""

from typing import Any

from calkit.data.resolving import Resolved
from calkit.data.splits import published_split
from calkit.experiment.digest import digest
from calkit.testing.probes import require
from calkit.testing.rules import Rules, Subject

RULES: Rules = Rules()


def _loaded(subject: Subject) -> Any:
    return Resolved(subject.registry, subject.entry, subject.options).load()


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    _loaded(subject)


@RULES.add("enough labels", "Give ten labelled items or more, of two classes or more. -1 is no label.")
def _enough_labels(subject: Subject) -> None:
    data = _loaded(subject)
    data.usual_split(0)
    require(len(data.labels[data.labels >= 0].unique()) > 1, "All of its labels are the same.")


@RULES.add("separate splits", "Give each split three masks, train, val and test, that share no node.")
def _separate_splits(subject: Subject) -> None:
    data = _loaded(subject)
    masks = getattr(data, "masks", {})
    for run in range(max(map(len, masks.values()), default=0)):
        published_split(data.labels, masks, run)


@RULES.add("repeatable", "Give whatever is random a seed, or no run can be resumed or repeated.")
def _repeatable(subject: Subject) -> None:
    require(digest(_loaded(subject)) == digest(_loaded(subject)), "Loading it twice gives different data.")
