"""Rows of results, grouped into comparisons of methods over runs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from calkit.experiment.config import NO_SHIFT, UNCALIBRATED
from calkit.metrics.catalog import SCORES, Score

Row = Mapping[str, Any]

LEVEL, FEWEST_RUNS = 0.05, 3
# A smaller lead is rounding, however consistent it is.
_ROUNDING = 1e-6
KNOWN_MARK = "†"

MEASURES = SCORES | {
    "changed": Score("changed", better=None, decimals=1),
    "moved": Score("moved from TS", better=None),
    "fit_seconds": Score("fit, s", percent=False, better=None, decimals=3),
    "peak_memory_mb": Score("memory, MB", percent=False, better=None, decimals=0),
    "epochs": Score("epochs", percent=False, better=None),
}
DECISION_MEASURES = {
    "coverage": Score("coverage", better=None),
    "size": Score("set size", percent=False, decimals=3),
    "singletons": Score("one class", better=None),
    "answered": Score("answered", better="higher"),
    "error": Score("error", better=None),
    "flagged": Score("flagged", better=None),
    "precision": Score("precision", better=None),
    "recall": Score("recall", better=None),
    "certified": Score("certified", better=None, decimals=0),
}
MEASURES |= DECISION_MEASURES


def grouped[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def printable(text: Any) -> str:
    """One line with no control characters, whatever a name or an error message holds."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def shift_name(shift: str) -> str:
    return "in distribution" if shift == NO_SHIFT else printable(shift)


@dataclass
class Method:
    """One loss and calibrator, over its runs on one test set."""

    name: str
    loss: str
    calibrator: str
    rows: list[Row]

    @property
    def reads_known(self) -> bool:
        return any(row.get("reads_known") for row in self.rows)

    @property
    def label(self) -> str:
        """Its name in a table."""
        return self.name + KNOWN_MARK * self.reads_known

    @property
    def runs_at_ts(self) -> int:
        """In how many runs a method that is not temperature scaling came out as just that."""
        is_plain = self.calibrator.partition(":")[0] in ("ts", UNCALIBRATED)
        return 0 if is_plain else list(self.values("moved").values()).count(0)

    def parts(self, key: str) -> dict[Any, "Method"]:
        """For each of its "groups" or "decisions": the same method, with those scores as its rows."""
        entries = ((name, row["run"], part) for row in self.rows for name, part in row.get(key, {}).items())
        return {
            name: replace(self, rows=[{**part, "run": run} for _, run, part in found])
            for name, found in grouped(entries, lambda entry: entry[0]).items()
        }

    def values(self, key: str) -> dict[int, float]:
        return {row["run"]: row[key] for row in self.rows if row.get(key) is not None}

    def mean(self, key: str) -> float | None:
        values = self.values(key)
        return sum(values.values()) / len(values) if values else None

    def typical(self, key: str) -> float | None:
        """What tables show: the mean, but for time the median, since a first fit also pays for imports."""
        values = list(self.values(key).values())
        return float(np.median(values)) if values and key == "fit_seconds" else self.mean(key)

    def spread(self, key: str) -> float | None:
        """The sample standard deviation over runs."""
        values = list(self.values(key).values())
        return float(np.std(values, ddof=1)) if len(values) > 1 else None

    def beats(self, other: "Method", key: str) -> bool:
        """Whether a two-sided t-test, paired by run, finds this method the better one."""
        ours, theirs = self.values(key), other.values(key)
        leads = _sign(key) * np.array([ours[run] - theirs[run] for run in ours if run in theirs])
        if len(leads) < FEWEST_RUNS:
            return False
        return bool(leads.mean() > max(margin(leads), _ROUNDING * abs(self.mean(key) or 0)))


def margin(values: np.ndarray) -> float:
    """Half the width of Student's interval for the mean of two or more values."""
    from scipy.special import stdtrit

    return stdtrit(len(values) - 1, 1 - LEVEL / 2) * values.std(ddof=1) / len(values) ** 0.5


def _sign(key: str) -> int:
    return 1 if MEASURES[key].better == "higher" else -1


@dataclass
class Comparison:
    """The methods that were scored on one test set of one dataset and classifier."""

    methods: list[Method]

    @classmethod
    def of_scores(cls, scores: Mapping[str, Row]) -> Self:
        """Named results of `evaluate`, as methods of one run each."""
        return cls([Method(printable(name), "", name, [{**row, "run": 0}]) for name, row in scores.items()])

    @cached_property
    def groups(self) -> dict[Any, "Comparison"]:
        return self._parts("groups")

    @cached_property
    def decisions(self) -> dict[str, "Comparison"]:
        """By rule."""
        return self._parts("decisions")

    def _parts(self, key: str) -> dict[Any, "Comparison"]:
        parts = (pair for method in self.methods for pair in method.parts(key).items())
        by_name = grouped(parts, lambda pair: pair[0])
        return {name: Comparison([method for _, method in pairs]) for name, pairs in by_name.items()}

    @property
    def leading_error(self) -> str:
        return "ece_positive" if self.has("ece_positive") else "ece"

    def find(self, calibrator: str) -> Method | None:
        return next((method for method in self.methods if method.calibrator == calibrator), None)

    def has(self, key: str) -> bool:
        return any(method.values(key) for method in self.methods)

    def ranked(self, key: str) -> list[Method]:
        """The methods that have this score, best first."""
        scored = [method for method in self.methods if method.values(key)]
        return sorted(scored, key=lambda method: -_sign(key) * (method.mean(key) or 0))

    @cached_property
    def winners(self) -> dict[str, Method]:
        """For each score, the method that beats every other one, if there is such a method."""
        rankings = {key: self.ranked(key) for key, score in MEASURES.items() if score.better}
        return {
            key: ranking[0]
            for key, ranking in rankings.items()
            if len(ranking) > 1 and all(ranking[0].beats(other, key) for other in ranking[1:])
        }


@dataclass
class Setting:
    """One dataset and classifier, with a comparison for each test set."""

    dataset: str
    classifier: str
    rows: list[Row] = field(repr=False)

    @cached_property
    def losses(self) -> list[str]:
        return list(dict.fromkeys(row["loss"] for row in self.rows))

    @cached_property
    def runs(self) -> int:
        return len({row["run"] for row in self.rows})

    @cached_property
    def generated(self) -> bool:
        return any(row.get("generated") for row in self.rows)

    @cached_property
    def name(self) -> str:
        loss = f", loss {self.losses[0]}" if len(self.losses) == 1 and self.losses != ["nll"] else ""
        return printable(f"{self.dataset}{' (generated)' * self.generated}, {self.classifier}{loss}")

    @cached_property
    def shifts(self) -> dict[str, Comparison]:
        """By test set, with the one in distribution first."""
        by_shift = grouped(self.rows, lambda row: row.get("shift", NO_SHIFT))
        return {shift: self._compare(by_shift[shift]) for shift in sorted(by_shift, key=NO_SHIFT.__ne__)}

    @property
    def main(self) -> Comparison:
        return next(iter(self.shifts.values()))

    def _compare(self, rows: list[Row]) -> Comparison:
        rows = sorted(rows, key=lambda row: self.losses.index(row["loss"]))
        groups = grouped(rows, lambda row: (row["loss"], row["calibrator"]))
        return Comparison([Method(self._method_name(*pair), *pair, group) for pair, group in groups.items()])

    def _method_name(self, loss: str, calibrator: str) -> str:
        if len(self.losses) == 1:
            return printable(calibrator)
        return printable(loss if calibrator == UNCALIBRATED else f"{loss} + {calibrator}")


def settings_of(results: Mapping[str, Any]) -> list[Setting]:
    groups = grouped(results["rows"], lambda row: (row["dataset"], row["classifier"]))
    return [Setting(*pair, rows) for pair, rows in groups.items()]


def summarize(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One flat record per dataset, classifier, test set, loss and calibrator.

    It has each score's mean under the score's key, its standard deviation under `<key>_std`,
    and under `wins` the scores on which a paired test puts the method ahead of all others.
    """
    return [
        {"dataset": setting.dataset, "generated": setting.generated, "classifier": setting.classifier}
        | {"shift": shift, "loss": method.loss, "calibrator": method.calibrator, "runs": len(method.rows)}
        | _statistics(method)
        | {"reads_known": method.reads_known}
        | {"wins": " ".join(key for key, winner in comparison.winners.items() if winner is method)}
        for setting in settings_of(results)
        for shift, comparison in setting.shifts.items()
        for method in comparison.methods
    ]


def _statistics(method: Method) -> dict[str, float | None]:
    statistics: dict[str, float | None] = {}
    for key in filter(method.values, MEASURES):
        statistics |= {key: method.mean(key), f"{key}_std": method.spread(key)}
    for rule, part in method.parts("decisions").items():
        statistics |= {f"{rule} {key}": value for key, value in _statistics(part).items()}
    return statistics


def warning_lines(rows: Iterable[Row]) -> list[str]:
    """Each warning once, with the calibrators that gave it."""
    pairs = dict.fromkeys((note, row["calibrator"]) for row in rows for note in row.get("warnings", ()))
    by_note = grouped(pairs, lambda pair: pair[0])
    return [printable(f"{', '.join(name for _, name in givers)}: {note}") for note, givers in by_note.items()]


def failure_lines(results: Mapping[str, Any]) -> list[str]:
    """One line for each thing that failed, however many of its runs did."""

    def what(failure: Row) -> tuple[str, str]:
        parts = (failure.get(key) for key in ("dataset", "classifier", "loss", "calibrator"))
        return ", ".join(str(part) for part in parts if part), str(failure.get("error", "failed"))

    lines = []
    for (where, error), failures in grouped(results.get("failures", ()), what).items():
        runs = [str(failure["run"]) for failure in failures if failure.get("run") is not None]
        when = f" (run{'s' * (len(runs) > 1)} {', '.join(runs)})" if runs else ""
        lines.append(printable(f"{where}{when}: {error}"))
    return lines
