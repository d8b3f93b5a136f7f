"""From held-out predictions to scores with intervals, and a verdict."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.cross_validation import HeldOut
from calkit.calibration.examples import Examples
from calkit.calibration.prior import base_rate, base_rate_note
from calkit.errors import InputError
from calkit.metrics import evaluate
from calkit.nn.context import Shapes
from calkit.utils.torch_state import seeded

# The intervals are a jackknife's, which leaves out one group of rows at a time, with Student's t for 95%.
_GROUPS, _T = 10, 2.26
_WITH_INTERVALS = ("accuracy", "nll", "brier", "ece", "ece_positive", "roc_auc", "average_precision", "map")
_NEGLIGIBLE = 0.05  # of the NLL
_ROUNDING = 1e-3  # likewise: a smaller change counts as none, however sure it is
_FEWEST_ROWS = 30  # with fewer, an interval is not to be trusted


def judge(model: Calibrator, held: HeldOut, groups: Any = None) -> dict[str, Any]:
    """The result of `calkit.cross_validate`. `groups` has a name for each node."""
    data, tables = held.examples, {"before": held.before, "after": held.after}
    if groups is not None:
        groups = groups.cpu() if isinstance(groups, Tensor) else groups
        if len(groups) != len(data.labels):
            raise InputError(f"groups has {len(groups)} entries, but there are {len(data.labels)} nodes.")
        groups = np.asarray(groups, dtype=object)[held.rows.cpu().numpy()].tolist()
    scores = {name: evaluate(**held.arguments(logits), groups=groups) for name, logits in tables.items()}
    samples = {name: _jackknife(held, logits) for name, logits in tables.items()}
    intervals = {
        name: {key: _interval(scores[name][key], values, 0) for key, values in samples[name].items()}
        for name in tables
    }
    gain = scores["before"]["nll"] - scores["after"]["nll"]
    gains = samples["before"].get("nll", torch.zeros(0)) - samples["after"].get("nll", torch.zeros(0))
    low, high = _interval(gain, gains, -math.inf)
    changed = (data.task.answers(held.before) != data.task.answers(held.after)).double()
    weights = torch.ones(len(changed)) if data.weights is None else data.weights[held.rows]
    check = scores | {
        "intervals": intervals | {"nll_gain": (low, high)},
        "nodes": len(held.rows),
        "changed": float(
            (changed.view(len(changed), -1).mean(1).cpu() * weights.cpu()).sum() / weights.sum()
        ),
        "verdict": _verdict(low, high, scores["before"]["nll"], len(held.rows)),
        "absent_classes": _absent_classes(data),
        **_inputs(model, held),
    }
    if data.task.rows != "pair":
        return check | {"summary": _summary(check, "nodes")}
    rates = base_rate(data.task, [problem.class_shares().tolist() for problem in data.problems()])
    return check | {"base_rate": rates, "summary": f"{_summary(check, 'pairs')} {base_rate_note(rates)}"}


def _jackknife(held: HeldOut, logits: Tensor) -> dict[str, Tensor]:
    """Each score without each group of rows, if it is defined without every one."""
    groups = held.places % _GROUPS
    chosen = [groups != group for group in groups.unique()]
    if not all((held.examples.labels[held.rows[rows]] >= 0).any() for rows in chosen):
        return {}
    runs = [evaluate(**held.arguments(logits, rows), metrics=_WITH_INTERVALS) for rows in chosen]
    keys = [key for key in runs[0] if all(isinstance(run.get(key), float) for run in runs)]
    return {key: torch.tensor([run[key] for run in runs], dtype=torch.float64) for key in keys}


def _interval(value: float, samples: Tensor, lowest: float) -> tuple[float, float]:
    error = math.sqrt((len(samples) - 1) * samples.var(correction=0)) if len(samples) > 1 else math.inf
    return max(value - _T * error, lowest), value + _T * error


def _verdict(low: float, high: float, nll: float, rows: int) -> str:
    """`low` and `high` bound the fall in NLL."""
    if rows < _FEWEST_ROWS:
        return "too few labels"
    if low > _ROUNDING * nll or high < -_ROUNDING * nll:
        return "helped" if low > 0 else "hurt"
    return "no difference" if max(-low, high) < _NEGLIGIBLE * nll else "too few labels"


def _absent_classes(data: Examples) -> list[int]:
    """Those that no calibration node has; for a multi-label task, the labels that are never positive."""
    shares = data.task.class_shares(data.labels[data.calibration], data.logits.shape[1])
    return (shares == 0).nonzero()[:, 0].tolist()


def _inputs(model: Calibrator, held: HeldOut) -> dict[str, list[str]]:
    """The inputs that it used, and those that it could have used and was not given."""
    data, at_hand = held.examples, held.examples.any_graph
    given = {
        "edges": at_hand is not None and at_hand.num_edges > 0,
        "features": at_hand is not None and at_hand.num_features > 0,
        "training nodes": len(data.train) > 0,
    }
    graph = bool(held.reads & {"graph", "pairs"}) or (at_hand is None and _grows_with_a_graph(model, data))
    wanted = {
        "edges": graph,
        "features": graph and model.reads_features,
        "training nodes": bool(held.reads & {"train", "known"})
        or (at_hand is None and graph and data.task.rows != "pair"),
    }
    used = [name for name in given if wanted[name] and given[name]]
    if graph and data.graph is not None:
        is_weighted = data.graph.merged().weights is not None and not model.released
        used += ["edge weights"] * is_weighted + ["types"] * (data.graph.types is not None)
    used += ["known labels"] * ("known" in held.reads) + ["sample weights"] * (data.weights is not None)
    return {"used": ["logits", *used], "lacked": [name for name in given if wanted[name] and not given[name]]}


def _grows_with_a_graph(model: Calibrator, data: Examples) -> bool:
    """Whether it would have built a module with more numbers to fit."""
    classes = data.task.part_sizes(data.logits.shape[1])[0]
    with seeded(0, torch.device("cpu"), private=True):
        modules = [model.build(Shapes(classes, size, max_degree=size)) for size in (0, 2)]
    bare, full = (sum(tensor.numel() for tensor in module.state_dict().values()) for module in modules)
    return full > bare


def _summary(check: dict[str, Any], rows: str) -> str:
    """The verdict as one sentence."""
    before, after = check["before"]["nll"], check["after"]["nll"]
    change = f"the NLL of {check['nodes']:,} held-out {rows} went from {before:.3f} to {after:.3f}"
    return {
        "helped": f"Calibration helped: {change}.",
        "hurt": f"Calibration made things worse, so try another calibrator or none: {change}.",
        "no difference": f"Calibration made no difference: {change}.",
        "too few labels": f"There are too few labels to tell whether calibration helped: {change}.",
    }[check["verdict"]]
