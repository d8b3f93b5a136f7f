"""The jobs of one dataset: which of them are finished, and the rows that they add up to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from calkit.errors import InputError
from calkit.experiment.config import NO_SHIFT, UNCALIBRATED
from calkit.experiment.digest import code_digest, digest
from calkit.experiment.executor import Executor, Job, Workers
from calkit.experiment.plan import Candidate, Training
from calkit.experiment.progress import Steps
from calkit.experiment.run import Logits
from calkit.experiment.sources import GIVEN
from calkit.experiment.store import Record, Store

# Beside the data and the job's own names, these settings decide what a job computes.
_DECISIVE = ("seed", "protocol", "paper_config", "split", "links", "shifts", "epochs")


@dataclass
class Sweep:
    executor: Executor
    trainings: list[Training]
    candidates: list[Candidate]
    store: Store
    backend: str
    # By training and SPEC; a training's own entry has None for a SPEC.
    records: dict[tuple[Training, str | None], Record] = field(default_factory=dict)
    errors: dict[tuple[Training, str | None], str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self._parts) + len(self.trainings) * len(self.candidates)

    @cached_property
    def _parts(self) -> list[Training]:
        """The models to train. An ensemble shares its first member with the single classifier."""
        parts = (part for training in self.trainings for part in training.parts)
        return [] if self.executor.source.logits else list(dict.fromkeys(parts))

    @cached_property
    def _key(self) -> str:
        settings = [getattr(self.executor.config, name) for name in _DECISIVE]
        return digest(self.executor.source, settings, self.backend, code_digest(), str(torch.__version__))

    def perform(self, workers: Workers, steps: Steps) -> None:
        if self._parts:
            self._finish((Job(digest(self._key, part), part) for part in self._parts), workers, steps)
        self._finish(self._cell_jobs(steps), workers, steps)

    def _cell_jobs(self, steps: Steps) -> Iterator[Job]:
        for training in self.trainings:
            if self._error(training, None):
                steps.skip(len(self.candidates))
                continue
            logits = self._logits(training)
            key = digest(self._key, training, logits, self.executor.config.rules, self.executor.source.groups)
            yield from (
                Job(digest(key, candidate), training, candidate, logits) for candidate in self.candidates
            )

    def _error(self, training: Training, spec: str | None) -> str | None:
        """An ensemble's training fails with any of its members'."""
        keys = [(training, spec)] if spec else [(part, None) for part in training.parts]
        return next((self.errors[key] for key in keys if key in self.errors), None)

    def _logits(self, training: Training) -> Logits:
        if len(training.members) > 1:
            members, task = [self._logits(part) for part in training.parts], self.executor.source.task
            return {shift: task.read_logits([each[shift] for each in members]) for shift in members[0]}
        given = self.executor.source.logits.get(training.classifier)
        logits = self.store.logits(digest(self._key, training)) if given is None else {NO_SHIFT: given}
        if logits is None:
            raise InputError(f"A file in {self.store.folder} was removed during the run. Run it again.")
        return logits

    def _finish(self, jobs: Iterable[Job], workers: Workers, steps: Steps) -> None:
        """Take each job's record from the store, or else have it performed and stored."""
        started: dict[str, tuple[Training, str | None]] = {}

        def unfinished() -> Iterator[Job]:
            for job in jobs:
                name = job.training, job.candidate and job.candidate.spec
                if (record := self.store.record(job.key)) and (job.candidate or self.store.logits(job.key)):
                    self.records[name] = record
                    steps.reuse()
                else:
                    started[job.key] = name
                    steps.start(self._describe(*name))
                    yield job

        for outcome in workers(unfinished()):
            name = started[outcome.key]
            if outcome.record is None:
                self.errors[name] = str(outcome.error)
            else:
                self.store.save(outcome.key, outcome.record, outcome.logits)
                self.records[name] = outcome.record
            steps.finish(self._describe(*name) + " failed" * (outcome.record is None))

    def _describe(self, training: Training, spec: str | None) -> str:
        model = "".join(f", {name}" for name in (training.label, training.loss) if name != GIVEN)
        return f"{self.executor.source.name}{model}, run {training.run}: {spec or 'training'}"

    def results(self) -> dict[str, list[Record]]:
        """Rows, curves and failures, in the order of the grid however the jobs were scheduled."""
        rows, curves, failures = [], [], []
        for training in self.trainings:
            names: Record = {"dataset": self.executor.source.name, "classifier": training.label}
            names |= {"loss": training.loss, "run": training.run}
            trained = self._trained(training)
            curves += [names | curve for curve in trained.get("curves", ())]
            for spec in (None, *(candidate.spec for candidate in self.candidates)):
                if error := self._error(training, spec):
                    failures.append(names | {"calibrator": spec, "error": error})
                elif spec and (cell := self.records.get((training, spec))):
                    rows += [names | row for row in self._rows(spec, cell, trained)]
        return {"rows": rows, "curves": curves, "failures": failures}

    def _trained(self, training: Training) -> Record:
        """An ensemble costs its members' time together, and has no learning curve."""
        records = [self.records.get((part, None), {}) for part in training.parts]
        if len(records) == 1:
            return records[0]
        return {"train_seconds": sum(record.get("train_seconds", 0) for record in records)}

    def _rows(self, spec: str, cell: Record, trained: Record) -> list[Record]:
        shared = {
            "train_seconds": trained.get("train_seconds"),
            "generated": self.executor.source.data.generated,
            "warnings": cell["warnings"] + (trained.get("warnings", []) if spec == UNCALIBRATED else []),
        }
        return [{"calibrator": spec} | row | shared for row in cell["rows"]]
