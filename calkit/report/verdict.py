"""Which method did best across datasets, by NLL."""

from collections.abc import Sequence

import numpy as np

from calkit.report.summary import KNOWN_MARK, LEVEL, UNCALIBRATED, Setting, grouped, margin
from calkit.report.tables import Cell, Column, Table, labels_by_name

_BASELINES = (UNCALIBRATED, "ts")
_LEGEND = (
    "Methods are ranked by mean test NLL on each dataset and classifier; one that failed there is last. "
    "A win is a lead over every other method by a paired t-test. A gain is the fall in NLL in percent, "
    f"as a mean over datasets, with its {1 - LEVEL:.0%} Student's interval across them."
)


def verdict_tables(settings: Sequence[Setting]) -> list[Table]:
    """One table, or none with fewer than two settings. Generated graphs count only if there is no other."""
    settings = [setting for setting in settings if not setting.generated] or settings
    settings = [setting for setting in settings if _nll(setting, UNCALIBRATED)]
    labels = labels_by_name(setting.main for setting in settings)
    if len(settings) < 2 or len(labels) < 2:
        return []
    ranks = dict(zip(labels, np.mean([_ranks(s, list(labels)) for s in settings], axis=0), strict=True))
    names = sorted(labels, key=ranks.__getitem__)
    winners = [winner.name for setting in settings if (winner := setting.main.winners.get("nll"))]
    columns = [
        Column("mean rank", [Cell(f"{ranks[name]:.2f}") for name in names]),
        Column("wins", [Cell(f"{winners.count(name)} of {len(settings)}") for name in names]),
        *(
            Column(f"gain over {baseline}", [_gain_cell(_gains(settings, name, baseline)) for name in names])
            for baseline in _BASELINES
            if any(_nll(setting, baseline) for setting in settings)
        ),
    ]
    leaders = [name for name in names if ranks[name] == ranks[names[0]]]
    marked = f" {KNOWN_MARK} reads known labels." * any(label != name for name, label in labels.items())
    remark = _sentence(settings, leaders)
    return [Table("Verdict across datasets", [labels[n] for n in names], columns, remark, _LEGEND + marked)]


def _nll(setting: Setting, calibrator: str) -> float | None:
    method = setting.main.find(calibrator)
    return None if method is None else method.mean("nll")


def _nll_by_name(setting: Setting) -> dict[str, float]:
    return {method.name: method.mean("nll") or 0 for method in setting.main.ranked("nll")}


def _ranks(setting: Setting, names: list[str]) -> np.ndarray:
    """From 1. Methods that differ only by rounding share the mean of their ranks."""
    found = _nll_by_name(setting)
    nll = np.array([found.get(name, np.inf) for name in names])
    tied = np.isclose(nll[:, None], nll, rtol=1e-6, atol=0)
    return ((nll[:, None] > nll) & ~tied).sum(1) + (tied.sum(1) + 1) / 2


def _gains(settings: Sequence[Setting], name: str, baseline: str) -> np.ndarray:
    """A gain for each dataset. Classifiers on one dataset are not independent, so they are averaged."""
    gains = [
        (setting.dataset, 100 * (1 - nll / base))
        for setting in settings
        if (nll := _nll_by_name(setting).get(name)) is not None and (base := _nll(setting, baseline))
    ]
    return np.array([np.mean([gain for _, gain in same]) for same in grouped(gains, lambda g: g[0]).values()])


def _gain_cell(gains: np.ndarray) -> Cell:
    if not len(gains):
        return Cell()
    if len(gains) < 2 or not gains.any():
        return Cell(f"{gains.mean():z.1f}")
    mean, half = gains.mean(), margin(gains)
    return Cell(f"{mean:z.1f}", interval=f"{mean - half:z.1f}, {mean + half:z.1f}")


def _sentence(settings: Sequence[Setting], leaders: list[str]) -> str:
    if len(leaders) > 1:
        return f"{' and '.join(leaders)} share the best mean rank."
    text, gains = f"{leaders[0]} has the best mean rank", _gains(settings, leaders[0], UNCALIBRATED)
    if not gains.any():
        return f"{text}."
    side = "below" if gains.mean() > 0 else "above"
    text += f", and its NLL is on average {abs(gains.mean()):.1f}% {side} the uncalibrated model's."
    is_clear = len(gains) > 1 and abs(gains.mean()) > margin(gains)
    return text + " These datasets are too few or differ too much to expect that on others." * (not is_clear)
