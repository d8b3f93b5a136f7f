"""Performs the jobs of one dataset, in whichever process it is sent to."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from calkit.experiment.cell import calibrate
from calkit.experiment.config import Config
from calkit.experiment.plan import Candidate, Training
from calkit.experiment.provenance import TracingRegistry
from calkit.experiment.run import Logits, Run
from calkit.experiment.sources import Source
from calkit.experiment.store import Record
from calkit.experiment.training import train
from calkit.ops.backend import use_backend
from calkit.registry.plugin_errors import describe_error
from calkit.utils.pyg import hide_pyg_warnings

WORKER_DIED = "Its worker process died: it crashed, or was killed, perhaps for lack of memory."


@dataclass
class Job:
    """A training or, with `candidate` and `logits`, a cell."""

    key: str
    training: Training
    candidate: Candidate | None = None
    logits: Logits | None = None


@dataclass
class Outcome:
    key: str
    record: Record | None = None
    logits: Logits | None = None
    error: str | None = None


Workers = Callable[[Iterable[Job]], Iterator[Outcome]]
"""Performs jobs, taking only a few ahead, and yields their outcomes in any order."""


@dataclass
class Executor:
    config: Config
    source: Source
    _latest: Run | None = None

    @cached_property
    def registry(self) -> TracingRegistry:
        return TracingRegistry(self.config.plugins)

    def perform(self, job: Job) -> Outcome:
        """Whatever a plugin raises becomes the outcome's error, so that it costs no other job."""
        with warnings.catch_warnings(record=True) as caught:
            hide_pyg_warnings()
            try:
                self.registry.used.clear()
                with use_backend(self.config.backend):
                    record, logits = self._compute(job)
            except (Exception, SystemExit) as error:
                return Outcome(job.key, error=describe_error(error))
            notes = list(dict.fromkeys(str(warning.message) for warning in caught))
            return Outcome(job.key, record | {"plugins": self.registry.trace(), "warnings": notes}, logits)

    def _compute(self, job: Job) -> tuple[Record, Logits | None]:
        run = self._latest
        if run is None or run.number != job.training.run:
            run = self._latest = Run(self.config, self.registry, self.source, job.training.run)
        if job.candidate is None or job.logits is None:
            return train(run, job.training)
        return calibrate(run, job.candidate, job.logits), None
