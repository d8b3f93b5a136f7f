"""One run on one dataset: training its classifier, and fitting and scoring a calibrator on the logits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from calkit.base import Calibrator
from calkit.classifiers import fit_classifier
from calkit.data import Dataset
from calkit.experiment.config import Config
from calkit.experiment.cost import measured
from calkit.experiment.curves import SCORES, LearningCurves
from calkit.experiment.plan import Method, Training
from calkit.experiment.sources import Source
from calkit.experiment.store import Record
from calkit.graph import Graph
from calkit.metrics import evaluate
from calkit.ops.backend import backend_name
from calkit.options import parse_spec
from calkit.registry import Registry
from calkit.report.digest import diagnostics
from calkit.report.summary import NO_SHIFT, UNCALIBRATED
from calkit.shifts import make_trial

Logits = dict[str, Tensor]
"""By test set; one that only chooses other items of the same data has no entry."""


class TestSet(NamedTuple):
    data: Any
    items: Tensor

    @property
    def graph(self) -> Graph | None:
        """What calibrators and scores get. In a set of graphs the items are not nodes, so there is none."""
        return self.data.graph if isinstance(self.data, Dataset) else None


def _on_device(data: Any, device: torch.device) -> Any:
    if not isinstance(data, Dataset):
        return data.to(device)
    return data if data.graph is None else replace(data, graph=data.graph.to(device))


@dataclass
class Run:
    config: Config
    registry: Registry
    source: Source
    device: torch.device
    number: int

    def __post_init__(self) -> None:
        self.seed, self.multilabel = self.config.seed + self.number, self.source.task == "multilabel"
        self.data = _on_device(self.source.data, self.device)
        chosen = self.source.split(self.config, self.number)
        self.split, shifted = make_trial(self.source.data, self.config.shifts, self.seed, chosen)
        self.tests = {NO_SHIFT: TestSet(self.data, self.split.test)}
        for shift, (data, items) in shifted.items():
            self.tests[shift] = TestSet(
                self.data if data is self.source.data else _on_device(data, self.device), items
            )

    def train(self, training: Training) -> tuple[Record, Logits]:
        curves = LearningCurves(self._score_classifier)
        with measured(self.device) as cost:
            module = self._fit_classifier(training, curves if self.config.shifts else None).eval()
        changed = {
            shift: test
            for shift, test in self.tests.items()
            if shift == NO_SHIFT or test.data is not self.data
        }
        with torch.no_grad():
            logits = {
                shift: module(test.graph or test.data).cpu().contiguous() for shift, test in changed.items()
            }
        return {"train_seconds": cost["fit_seconds"], "curves": list(curves.curves.values())}, logits

    def _fit_classifier(self, training: Training, on_epoch: LearningCurves | None) -> torch.nn.Module:
        config, data = self.config, self.data
        preset = "paper/maxent" if config.protocol == "paper" else None
        train_labels = self.source.data.labels[self.split.train]
        loss = self.registry.loss_for(
            training.loss, train_labels, data.classes, multilabel=self.multilabel, preset=preset
        )
        shared: dict[str, Any] = {"train": self.split.train, "validation": self.split.calibration}
        shared |= {"protocol": config.protocol}
        shared |= {
            "loss": loss.to(self.device),
            "seed": self.seed,
            "on_epoch": on_epoch,
            "epochs": config.epochs,
        }
        if not isinstance(data, Dataset):
            from calkit.classifiers.pooled import fit_pooled

            return fit_pooled(training.classifier, data, **shared)
        shared |= {"dataset": data.name, "paper_config": config.paper_config}
        return fit_classifier(training.classifier, data.graph, self.known, data.classes, **shared)

    def _score_classifier(self, module: torch.nn.Module) -> dict[str, dict[str, float]]:
        scores = {}
        for shift, test in self.tests.items():
            logits = module(test.graph)[test.items] if test.graph else module(test.data, test.items)
            labels = test.data.labels[test.items]
            scores[shift] = evaluate(labels, logits=logits, multilabel=self.multilabel, metrics=SCORES)
        return scores

    @cached_property
    def known(self) -> Tensor:
        """The labels that fitting may see: those of the training and calibration items."""
        labels, seen = self.source.data.labels, torch.cat([self.split.train, self.split.calibration])
        return torch.full_like(labels, -1).index_copy_(0, seen, labels[seen])

    def calibrate(self, method: Method, logits: Logits) -> Record:
        logits = {shift: table.to(self.device) for shift, table in logits.items()}
        model, cost = None, {"fit_seconds": 0.0}
        if method.spec != UNCALIBRATED:
            seed = {} if "seed" in parse_spec(method.spec)[1] else {"seed": self.seed}
            model = self.registry.calibrator(method.spec, **method.options, **seed)
            with measured(self.device) as cost:
                self._fit(model, logits[NO_SHIFT])
            cost["epochs"] = model.epochs
        rows = []
        for shift, test in self.tests.items():
            scores = self._score(model, test, logits.get(shift, logits[NO_SHIFT]), shift)
            rows.append({"shift": shift, **scores, **cost, "backend": backend_name(self.device)})
        return {"rows": rows}

    def _fit(self, model: Calibrator, logits: Tensor) -> None:
        train = self.split.train if len(self.split.train) else None
        graph = self.tests[NO_SHIFT].graph
        model.fit(
            graph,
            logits,
            self.known,
            calibration=self.split.calibration,
            train=train,
            multilabel=self.multilabel,
        )

    def _score(self, model: Calibrator | None, test: TestSet, before: Tensor, shift: str) -> Record:
        after = before
        mixture: dict[str, Any] = {}
        if model is not None:
            nodes: dict[str, Any] = {}
            if test.graph and test.data is not self.data and not self.multilabel:
                nodes = {"train": self.split.train, "known": self.known}
            after = model.predict_logits(test.graph, before, **nodes)
            if model.expert_names and shift == NO_SHIFT:
                details = model.details(test.graph, before)
                mixture = {"details": details, "history": model.history, "expert_names": model.expert_names}
        labels, multilabel = test.data.labels, self.multilabel
        scores = evaluate(labels, logits=after, nodes=test.items, graph=test.graph, multilabel=multilabel)
        probs = after.sigmoid() if multilabel else after.softmax(1)
        digest = diagnostics(probs, labels, test.items, test.graph, multilabel=multilabel, **mixture)
        changed = self._answers(before[test.items]) != self._answers(after[test.items])
        return {**scores, "changed": changed.double().mean().item(), "diagnostics": digest}

    def _answers(self, logits: Tensor) -> Tensor:
        return logits > 0 if self.multilabel else logits.argmax(1)
