"""Trains a run's classifier."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from calkit.classifiers import fit_classifier, fit_links
from calkit.experiment.config import NO_SHIFT
from calkit.experiment.cost import measured
from calkit.experiment.plan import Training
from calkit.experiment.run import Logits, Run, Test
from calkit.experiment.store import Record
from calkit.metrics import evaluate

CURVE_STEP, CURVE_SCORES = 5, ("accuracy", "map", "nll", "ece")


@dataclass
class LearningCurves:
    """An `on_epoch` callback that records test scores. They are only drawn: nothing is chosen by them."""

    run: Run
    curves: dict[str, dict[str, Any]] = field(default_factory=dict)

    @torch.no_grad()
    def __call__(self, epoch: int, module: Module) -> None:
        if epoch and (epoch + 1) % CURVE_STEP:
            return
        for shift, test in self.run.tests.items():
            logits = _logits(module, test)[test.items] if test.graph else module(test.data, test.items)
            labels = test.data.labels[test.items]
            scores = evaluate(
                labels, logits=logits, multilabel=self.run.task.multilabel, metrics=CURVE_SCORES
            )
            curve = self.curves.setdefault(shift, {"shift": shift})
            for key, value in {"epoch": epoch + 1, **scores}.items():
                curve.setdefault(key, []).append(value)


def train(run: Run, training: Training) -> tuple[Record, Logits]:
    watcher = LearningCurves(run)
    with measured(run.device) as cost:
        module = _fit(run, training, watcher if run.config.shifts and training.members == (0,) else None)
    logits = {
        shift: _logits(module, test).detach().cpu().contiguous()
        for shift, test in run.tests.items()
        if shift == NO_SHIFT or test.data is not run.data
    }
    return {"train_seconds": cost["fit_seconds"], "curves": list(watcher.curves.values())}, logits


def _logits(module: Module, test: Test) -> Tensor:
    if test.pairs is None:
        return module(test.graph or test.data)
    return test.data.task.read_logits(module(test.graph, test.pairs))


def _fit(run: Run, training: Training, on_epoch: LearningCurves | None) -> Module:
    config, split = run.config, run.split
    data: Any = run.data
    preset = "paper/maxent" if config.protocol == "paper" else None
    # A link predictor trains on as many negatives as edges, as the calibration pairs have them.
    seen = run.known[split.calibration if run.task.rows == "pair" else split.train]
    loss = run.registry.loss_for(training.loss, run.task, seen, data.classes, preset)
    options: dict[str, Any] = {
        "loss": loss.to(run.device),
        "seed": run.seed_of(*training.members),
        "epochs": config.epochs,
        "on_epoch": on_epoch,
        "plugins": run.registry,
    }
    if run.task.rows == "pair":
        return fit_links(training.classifier, data.graph, data.pairs[:, split.calibration], seen, **options)
    options |= {"train": split.train, "validation": split.calibration, "protocol": config.protocol}
    if run.task.rows == "graph":
        from calkit.classifiers.pooled import fit_pooled

        return fit_pooled(training.classifier, data, **options)
    options |= {
        "dataset": data.paper_name,
        "paper_config": config.paper_config,
        "multilabel": run.task.multilabel,
    }
    return fit_classifier(training.classifier, data.graph, run.known, data.classes, **options)
