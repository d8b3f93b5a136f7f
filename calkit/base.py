"""What every calibrator has in common. A method adds `build` and `solve`."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from calkit import checks
from calkit.context import Context, Shapes
from calkit.errors import CalibrationWarning, InputError
from calkit.fitted import Fitted, checked_graph, keep_close_winners, require_features
from calkit.fitting import seeded
from calkit.graph import Graph
from calkit.memory import require_memory
from calkit.options import Seed
from calkit.problem import Problem, problems_of

if TYPE_CHECKING:
    from calkit.registry import Registry


@dataclass_transform(kw_only_default=True)
@dataclasses.dataclass(kw_only=True, eq=False)
class Calibrator:
    """A subclass is a dataclass, and its fields are its options. Make one with `calkit.calibrator(name)`."""

    seed: Seed = 0
    preset: str | None = None

    needs_graph: ClassVar[bool] = False
    reads_features: ClassVar[bool] = (
        True  # if it reads the graph, the features must then match the fitted ones
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def __post_init__(self) -> None:
        self.name = type(self).__name__
        self.metadata: dict[str, Any] = {}  # anything that JSON can hold; it is saved too
        self.state: Fitted | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The registry is unpickled first, because it loads the plugin files that the classes may be in."""
        return _blank, (vars(self).get("registry"), type(self)), vars(self)

    # What a method supplies.

    def build(self, shapes: Shapes) -> Module:
        """A module that maps a `Batch` to calibrated logits, with all its state in parameters and buffers."""
        raise NotImplementedError(f"{self.name} must define build(shapes).")

    def solve(self, module: Any, problem: Problem) -> None:
        """Fits `module` in place."""
        raise NotImplementedError(f"{self.name} must define solve(module, problem).")

    def validate(self) -> None:
        """Raises InputError if the options do not go together, or name something that is not registered."""

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        """About how many bytes fitting takes, beyond its inputs."""
        return 4.0 * context.logits.numel()

    @property
    def keeps_predictions(self) -> bool:
        """Whether it promises that no prediction changes."""
        return False

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("node",) if self.needs_graph else ("node", "graph", "multilabel")

    # What a method can use.

    @cached_property
    def registry(self) -> "Registry":
        """The one that made this calibrator."""
        from calkit.api import default_registry

        return default_registry()

    @property
    def released(self) -> bool:
        """Whether a preset asks for the behaviour of the authors' released code."""
        return (self.preset or "").startswith("paper/")

    def delegate(self, spec: str, problem: Problem) -> Any:
        """The module of another registered calibrator, fitted to the same problem."""
        other, context = self.registry.calibrator(spec), problem.context
        shapes = Shapes.of(context.graph if other.needs_graph else None, context.logits.shape[1])
        return other._solved(shapes, dataclasses.replace(problem, history={}))

    # What users call.

    def require_task(self, task: str) -> None:
        if task not in self.tasks:
            raise InputError(
                f"{self.name} cannot calibrate a {task} task; it serves: {', '.join(self.tasks)}."
            )

    def fit(
        self,
        graph: Graph | None,
        logits: Any = None,
        labels: Any = None,
        *,
        calibration: Any,
        train: Any = None,
        probs: Any = None,
        multilabel: bool = False,
    ) -> Self:
        """Fits on the `calibration` nodes. `train` are the classifier's own; both are masks or indices."""
        if multilabel:
            self.require_task("multilabel")
        if graph is None and self.needs_graph:
            raise InputError(f"{self.name} needs a graph, but it was given None.")
        with torch.inference_mode(False):
            scores = checks.as_scores(logits, probs, multilabel=multilabel).float()
            scores = scores.clone() if scores.is_inference() else scores
            graph = checked_graph(graph, scores)
            problems = problems_of(graph, scores, labels, calibration, train, multilabel)
            with seeded(self.seed, scores.device), torch.autocast(scores.device.type, enabled=False):
                self.state = self._fitted(graph, problems, multilabel)
        return self

    def _fitted(self, graph: Graph | None, problems: list[Problem], multilabel: bool) -> Fitted:
        first = problems[0]
        shapes = Shapes.of(graph, first.context.logits.shape[1])
        require_memory(self.memory_needed(shapes, first.context), first.labels.device, f"Fitting {self.name}")
        modules = [self._solved(shapes, problem) for problem in problems]
        reads, epochs = (
            first.context.reads,
            max(len(problem.history.get("stopping", ())) for problem in problems),
        )
        if multilabel:
            return Fitted(
                ModuleList(modules), dataclasses.replace(shapes, classes=len(modules)), True, reads, epochs
            )
        state = Fitted(modules[0], shapes, False, reads, epochs, first.history)
        if reads & {"train", "known"}:
            state.fingerprint = None if graph is None else graph.fingerprint
            state.train, state.known = first.train.clone() if "train" in reads else None, first.labels
        return state

    def _solved(self, shapes: Shapes, problem: Problem) -> Module:
        module = self.build(shapes)
        if not problem.labels.is_cpu:
            module.to(problem.labels.device)
        if not len(problem.calibration):
            warnings.warn(
                "A label is missing for every calibration item, so it is not calibrated.",
                CalibrationWarning,
                stacklevel=5,
            )
            return module.eval()
        for part in module.modules():
            if hasattr(part, "adapt"):
                part.adapt(problem.context)
        self.solve(module, problem)
        return module.eval()

    def details(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> dict[str, Tensor]:
        """Tensors with a row per node: the calibrated "logits", and whatever else the method records."""
        return self._applied(graph, logits, probs, train, known)[1]

    def predict_logits(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> Tensor:
        """[N, K] calibrated logits."""
        scores, details = self._applied(graph, logits, probs, train, known)
        return details["logits"] if self.multilabel else keep_close_winners(details["logits"], scores)

    def predict_proba(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> Tensor:
        """[N, K] calibrated probabilities, none of them 0. `train` and `known` (labels, -1 where unknown) are
        for calibrators that read them; on the graph that was fitted they are remembered."""
        scores, details = self._applied(graph, logits, probs, train, known)
        limits = torch.finfo(scores.dtype)
        if self.multilabel:
            return details["logits"].sigmoid().clamp_(limits.tiny, 1 - limits.eps / 2)
        return keep_close_winners(details["logits"].softmax(1).clamp_(min=limits.tiny), scores)

    def confidence(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> Tensor:
        """The calibrated probability that the classifier's own answer is right, for each node (and label)."""
        scores, details = self._applied(graph, logits, probs, train, known)
        if "confidence" in details:
            return details["confidence"].to(scores.dtype)
        if self.multilabel:
            return torch.where(scores > 0, details["logits"], -details["logits"]).sigmoid()
        return details["logits"].softmax(1).gather(1, scores.argmax(1, keepdim=True))[:, 0]

    def _applied(
        self, graph: Any, logits: Any, probs: Any, train: Any, known: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        state, scores = self.fitted, checks.as_scores(logits, probs, multilabel=self.multilabel)
        if isinstance(graph, Graph) and "graph" in state.reads and self.reads_features:
            require_features(self.name, state.shapes, graph)
        details = state.apply(self.name, graph, scores, train, known)
        return scores, details | {"logits": details["logits"].to(scores.dtype)}

    def save(self, path: str | os.PathLike[str], *, embed_labels: bool = False) -> None:
        """Writes one safetensors file, whole or not at all. It holds no labels unless `embed_labels`."""
        from calkit.saving import save_calibrator

        save_calibrator(self, path, embed_labels)

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def fitted(self) -> Fitted:
        if self.state is None:
            raise InputError(f"{self.name} is not fitted yet: call fit first.")
        return self.state

    @property
    def module(self) -> Any:
        return self.fitted.module

    @property
    def shapes(self) -> Shapes:
        return self.fitted.shapes

    @property
    def multilabel(self) -> bool:
        return self.fitted.multilabel

    @property
    def epochs(self) -> int:
        """The number of epochs run; 0 for an exact solver."""
        return self.fitted.epochs

    @property
    def history(self) -> dict[str, Tensor]:
        return self.fitted.history

    @property
    def expert_names(self) -> list[str]:
        return [name for part in self.module.modules() for name in getattr(part, "expert_names", ())]


def _blank(registry: Any, cls: type[Calibrator]) -> Calibrator:
    return object.__new__(cls)
