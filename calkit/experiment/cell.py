"""Fits one calibrator to a run's logits, and scores it on each test set."""

from typing import Any

from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.prediction import Prediction
from calkit.calibration.prior import base_rate
from calkit.experiment.config import NO_SHIFT, UNCALIBRATED
from calkit.experiment.cost import measured
from calkit.experiment.decisions import Deciding
from calkit.experiment.plan import Candidate
from calkit.experiment.run import Logits, Run, Test
from calkit.experiment.store import Record
from calkit.metrics import evaluate
from calkit.metrics.diagnostics import diagnostics
from calkit.ops.backend import backend_name


def calibrate(run: Run, candidate: Candidate, logits: Logits) -> Record:
    # Copies, so that a plugin that writes to its input cannot spoil the other cells.
    logits = {shift: table.to(run.device, copy=True) for shift, table in logits.items()}
    baseline = candidate.spec == UNCALIBRATED
    model, cost = (None, {"fit_seconds": 0.0}) if baseline else _fit(run, candidate, logits[NO_SHIFT])
    reads_known = model is not None and "known" in model.fitted.reads
    deciding = Deciding(run, model, logits[NO_SHIFT]) if model is not None and run.config.rules else None
    rows = []
    for shift, test in run.tests.items():
        before = logits.get(shift, logits[NO_SHIFT])
        after, mixture = before, {}
        if model is not None:
            prediction = _apply(run, model, test, before)
            after = prediction.logits
            mixture = _mixture(model, prediction) if shift == NO_SHIFT else {}
        scores = _score(run, test, before, after, mixture)
        if deciding is not None:
            scores["decisions"] = deciding.results(test, before)
        rows.append(
            {
                "shift": shift,
                **scores,
                **cost,
                "reads_known": reads_known,
                "backend": backend_name(run.device),
            }
        )
    return {"rows": rows}


def _seeded_model(run: Run, candidate: Candidate) -> Calibrator:
    """It has the run's seed unless its SPEC gives one, also if its factory takes none."""
    entry, typed = run.registry.prepare("calibrator", candidate.spec)
    seed = typed.get("seed", run.seed)
    if "seed" in entry.options:
        return run.registry.calibrator(candidate.spec, **candidate.options, seed=seed)
    model = run.registry.calibrator(candidate.spec, **candidate.options)
    model.seed = seed
    return model


def _fit(run: Run, candidate: Candidate, logits: Tensor) -> tuple[Calibrator, Record]:
    model = _seeded_model(run, candidate)
    test, (train, calibration, _) = run.tests[NO_SHIFT], run.split
    nodes = {"calibration": calibration, "train": train if len(train) else None}
    with measured(run.device) as cost:
        model.fit(test.graph, logits, run.known, pairs=test.pairs, multilabel=run.task.multilabel, **nodes)
    found: Record = {"epochs": model.epochs, "moved": model.moved, "expert_gains": model.expert_gains or None}
    if test.pairs is not None:
        found["base_rate"] = base_rate(run.task, model.fitted.class_shares or [])
    return model, cost | {name: value for name, value in found.items() if value is not None}


def _apply(run: Run, model: Calibrator, test: Test, logits: Tensor) -> Prediction:
    if test.graph is None or test.data is run.data:
        return model.predict(test.graph, logits, pairs=test.pairs)
    # A damaged graph has the same nodes, which the calibrator cannot know.
    return model.predict(test.graph, logits, train=run.split.train, known=run.known, pairs=test.pairs)


def _mixture(model: Calibrator, prediction: Prediction) -> dict[str, Any]:
    if not model.expert_names:
        return {}
    return {"details": prediction.details, "history": model.history, "expert_names": model.expert_names}


def _score(run: Run, test: Test, before: Tensor, after: Tensor, mixture: dict[str, Any]) -> Record:
    labels, items, task, groups = test.data.labels, test.items, run.task, run.source.groups
    rows: Record = {"graph": test.graph, "pairs": test.pairs, "multilabel": task.multilabel}
    scores = evaluate(labels, logits=after, nodes=items, groups=groups, **rows)
    probs = task.probs(after)
    old, new = (task.answers(table[items]) for table in (before, after))
    return scores | {
        "changed": (old != new).double().mean().item(),
        "diagnostics": diagnostics(probs, labels, items, **rows, **mixture),
    }
