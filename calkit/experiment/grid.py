"""Runs a whole experiment: one dataset after another, and only the jobs that are not finished yet."""

import importlib.metadata
import os
import platform
import sys
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from calkit.errors import CalibrationWarning, InputError
from calkit.experiment.config import Config, make_config
from calkit.experiment.executor import Executor
from calkit.experiment.plan import check_names, plan_candidates, plan_trainings
from calkit.experiment.progress import progress_bar
from calkit.experiment.provenance import TracingRegistry
from calkit.experiment.sources import load_sources
from calkit.experiment.store import Store, write_json
from calkit.experiment.sweep import Sweep
from calkit.experiment.workers import open_workers
from calkit.io import FileSpec
from calkit.ops.backend import backend_name, use_backend
from calkit.ops.devices import resolve_device
from calkit.utils.files import protect_inputs

OUTPUTS = ("results.json", "summary.csv", "runs.csv", "summary.md", "summary.tex", "report.html")


def run_experiment(
    config: Config,
    out: str | os.PathLike[str] | None = None,
    *,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Run the grid and return the contents of results.json.

    With `out`, that file is written there, and so is every finished cell, which later calls reuse.
    `jobs` processes, or the Dask cluster at `scheduler`, share the work.
    """
    config = make_config(msgspec.to_builtins(config))
    registry = TracingRegistry(config.plugins)
    check_names(config, registry)
    _require_shareable(registry, jobs, scheduler)
    with use_backend(config.backend):
        backend = backend_name(resolve_device(config.device))
    with tempfile.TemporaryDirectory(prefix="calkit-") if out is None else nullcontext(out) as folder:
        store = Store(Path(folder, "cells"), registry.is_current)
        sweeps = _plan(config, registry, store, backend)
        _prepare_folder(store.folder, config)
        for line in (line for sweep in sweeps for line in sweep.executor.source.summary if progress):
            print(line, file=sys.stderr)
        graphs = {sweep.executor.source.name: sweep.executor.source.description() for sweep in sweeps}
        results = _perform(sweeps, jobs, scheduler, progress)
        results["graphs"] = graphs
        results |= {"settings": msgspec.to_builtins(config), "versions": _versions()}
        results["plugins"] = registry.described
        write_json(Path(folder, "results.json"), results)
    _repeat_warnings(results["rows"])
    return results


def _require_shareable(registry: TracingRegistry, jobs: int, scheduler: str | None) -> None:
    if jobs < 1 or (jobs > 1 and scheduler):
        raise InputError("Pass either --jobs, which must be at least 1, or --scheduler.")
    if (jobs > 1 or scheduler) and (names := sorted(registry.used & registry.registered)):
        raise InputError(
            f"The {names[0]} was added with calkit.register, so other processes do not have it. "
            "Put it in a file, and name that in `plugins`."
        )


def _plan(config: Config, registry: TracingRegistry, store: Store, backend: str) -> list[Sweep]:
    sweeps = []
    for source in load_sources(config, registry):
        trainings = plan_trainings(config, registry, source)
        candidates = plan_candidates(config, registry, source)
        sweeps.append(Sweep(Executor(config, source), trainings, candidates, store, backend))
    return sweeps


def _prepare_folder(cells: Path, config: Config) -> None:
    files = [path for _, file in config.files.each() for path in FileSpec.parse(file).files()]
    protect_inputs([cells.parent / name for name in OUTPUTS], [*config.datasets, *files])
    try:
        cells.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to {cells.parent}: {error.strerror}. Choose another --out."
        ) from error


def _perform(sweeps: list[Sweep], jobs: int, scheduler: str | None, progress: bool) -> dict[str, Any]:
    results: dict[str, Any] = {"rows": [], "curves": [], "failures": []}
    with progress_bar(sum(sweep.size for sweep in sweeps), show=progress) as steps:
        while sweeps:
            sweep = sweeps.pop(0)  # a finished dataset is freed, with all that its graph has cached
            with open_workers(sweep.executor, jobs, scheduler) as workers:
                sweep.perform(workers, steps)
            for part, entries in sweep.results().items():
                results[part] += entries
    return results


def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("calkit", "torch", "numpy", "scipy")}
    return packages | {"python": platform.python_version(), "platform": platform.platform()}


def _repeat_warnings(rows: list[dict[str, Any]]) -> None:
    """Jobs keep their warnings, so that they also arrive from other processes and from earlier runs."""
    notes = (f"{row['dataset']}, {row['calibrator']}: {note}" for row in rows for note in row["warnings"])
    for note in dict.fromkeys(notes):
        warnings.warn(note, CalibrationWarning, stacklevel=3)
