"""From a config to the jobs that it asks for, with every name and option checked before any of them runs."""

import itertools
import warnings
from typing import Any, NamedTuple

from calkit.calibration.calibrator import Calibrator
from calkit.classifiers.choice import graph_classifier, link_classifier, node_classifier
from calkit.data import Dataset, Split
from calkit.errors import CalibrationWarning, InputError
from calkit.experiment.config import UNCALIBRATED, Config
from calkit.experiment.sources import GIVEN, Source
from calkit.registry import Registry
from calkit.shifts import make_trial, parse_shift

DEFAULT_CLASSIFIER, DEFAULT_RUNS = "gcn", 3
DEFAULT_CALIBRATORS, DEFAULT_WITHOUT_GRAPH = ["ts", "cagcn", "gets", "evidence"], ["ts", "evidence"]
DEFAULT_ON_PAIRS = ["ts", "vs", "evidence"]  # with two classes, vs is Platt scaling


class Training(NamedTuple):
    """One classifier or an ensemble, whose logits all calibrators share. Member 0 has the run's own seed."""

    classifier: str
    loss: str
    run: int
    members: tuple[int, ...] = (0,)

    @property
    def parts(self) -> list["Training"]:
        """Each member's own training."""
        return [self._replace(members=(member,)) for member in self.members]

    @property
    def label(self) -> str:
        """What results and messages call the classifier."""
        if len(self.members) > 1:
            return f"{self.classifier} (ensemble of {len(self.members)})"
        return f"{self.classifier} (member {self.members[0] + 1})" if self.members[0] else self.classifier


class Candidate(NamedTuple):
    """A calibrator's SPEC as typed, and the options that the experiment adds to it."""

    spec: str
    options: dict[str, Any]


def check_names(config: Config, registry: Registry) -> None:
    """Whatever can be checked without the data."""
    for spec in config.classifiers:
        registry.create("classifier", spec)
    for spec in config.rules:
        if "calibrator" in registry.prepare("rule", spec)[1]:
            raise InputError(f"A rule is tried on every calibrator. Name those with -c, not in {spec!r}.")
        if (rule := registry.create("rule", spec)).needs_groups:
            rule.require_groups(config.files.groups is not None)
    for spec in config.shifts:
        parse_shift(spec)
    for kind, specs in ("loss", config.losses), ("expert", config.experts), ("gate", [config.gate]):
        for spec in filter(None, specs):
            registry.prepare(kind, spec)
    candidates = _candidates(config, registry, DEFAULT_CALIBRATORS, preset=None)
    for flag, option, given in ("--expert", "experts", config.experts), ("--gate", "gate", config.gate):
        if given and not any(option in candidate.options for candidate in candidates):
            raise InputError(
                f"{flag} applies to none of the calibrators. Add one that takes it, such as -c gets."
            )
    for candidate in candidates:
        _trial_model(registry, candidate)


def _trial_model(registry: Registry, candidate: Candidate) -> Calibrator | None:
    """None if the plugin's own code fails, which is left to cost its cells and no others."""
    try:
        return registry.calibrator(candidate.spec, **candidate.options)
    except InputError:
        raise
    except Exception:
        return None


def plan_candidates(config: Config, registry: Registry, source: Source) -> list[Candidate]:
    """The baseline, then the calibrators, each of which is known to suit the data."""
    on_nodes = source.task.name == "node" and source.data.graph is not None
    defaults = DEFAULT_CALIBRATORS if on_nodes else DEFAULT_WITHOUT_GRAPH
    defaults = DEFAULT_ON_PAIRS if source.task.rows == "pair" else defaults
    candidates = _candidates(config, registry, defaults, _preset(config, source))
    for candidate in candidates:
        if (model := _trial_model(registry, candidate)) is None:
            continue
        model.require_task(source.task)
        if model.needs_graph and source.data.graph is None:
            raise InputError(
                f"The calibrator {candidate.spec!r} needs the graph: pass --edges, or choose -c ts."
            )
    return [Candidate(UNCALIBRATED, {}), *candidates]


def _preset(config: Config, source: Source) -> str | None:
    if config.protocol != "paper" or source.task.name != "node":
        return None
    if isinstance(source.data, Dataset) and source.data.paper_name:
        return f"paper/{source.data.paper_name}"
    message = f"The GETS paper has no settings for {source.name}, so the calibrators use Cora's."
    warnings.warn(message, CalibrationWarning, stacklevel=1)
    return "paper/cora"


def _candidates(
    config: Config, registry: Registry, defaults: list[str], preset: str | None
) -> list[Candidate]:
    candidates = []
    for spec in config.specs() or defaults:
        entry, typed = registry.prepare("calibrator", spec)
        options: dict[str, Any] = {}
        if config.experts and "experts" in entry.options:
            own = typed.get("experts", entry.options["experts"].default)
            options["experts"] = [*(own if isinstance(own, list | tuple) else ()), *config.experts]
        if config.gate and "gate" in entry.options and "gate" not in typed:
            options["gate"] = config.gate
        if preset in getattr(entry.factory, "presets", ()) and "preset" not in typed:
            options["preset"] = preset
        candidates.append(Candidate(spec, options))
    return candidates


def plan_trainings(config: Config, registry: Registry, source: Source) -> list[Training]:
    split = make_trial(source.data_of(config.seed), config.shifts, config.seed, source.split(config, 0)).split
    if source.logits:
        if config.classifiers or config.losses or config.shifts or config.epochs or config.ensemble:
            raise InputError(
                "--classifier, --loss, --epochs, --ensemble and --shift need calkit to train: "
                "leave the logits out."
            )
        # More runs on the same logits and split would only feign agreement.
        fixed = _same_split_again(config, source, split)
        runs = range(config.runs or (1 if fixed else DEFAULT_RUNS))
        return [Training(name, GIVEN, run) for name in source.logits for run in runs]
    classifiers = config.classifiers or [DEFAULT_CLASSIFIER]
    _require_trainable(config, registry, source, classifiers)
    teams = (0,), tuple(range(config.ensemble or 1))
    axes = classifiers, config.losses or ["nll"], teams, range(config.runs or DEFAULT_RUNS)
    jobs = dict.fromkeys(itertools.product(*axes))
    return [Training(classifier, loss, run, members) for classifier, loss, members, run in jobs]


def _same_split_again(config: Config, source: Source, first: Split) -> bool:
    second = source.split(config, 1)
    return second is not None and second.calibration.equal(first.calibration)


def _require_trainable(config: Config, registry: Registry, source: Source, specs: list[str]) -> None:
    if not source.negatives and source.data.classes < source.task.fewest_columns:
        raise InputError(f"{source.name} has only one class; calibration needs at least two.")
    for spec in specs:
        if source.task.rows == "graph":
            graph_classifier(registry, spec, config.protocol)
        elif source.task.rows == "pair":
            link_classifier(registry, spec, source.data.graph)
        else:
            node_classifier(registry, spec, source.data.graph, None, config.protocol, config.paper_config)
