"""The side of a calibrator that its user sees: fit, predict and save."""

import dataclasses
import os
from typing import Any, Self

from torch import Tensor
from torch.nn import ModuleList

from calkit.calibration.method import Method
from calkit.calibration.prediction import Prediction
from calkit.calibration.problem import Problem, problems_of
from calkit.calibration.state import Fitted, checked_graph, require_features
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.context import Shapes
from calkit.utils import checks
from calkit.utils.memory import require_memory
from calkit.utils.torch_state import seeded


class Calibrator(Method):
    """Make one with `calkit.calibrator(name)`. A method subclasses this, and adds `build` and `solve`."""

    def __post_init__(self) -> None:
        self.metadata: dict[str, Any] = {}  # anything that JSON can hold; it is saved too
        self.state: Fitted | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The registry is unpickled first, because it loads the plugin files that the classes may be in."""
        return _blank, (vars(self).get("registry"), type(self)), vars(self)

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
        scores = checks.as_scores(logits, probs, multilabel=multilabel)
        with seeded(self.seed, scores.device):
            # A graph keeps products of a tensor while that object lives, and the caller's may be refilled.
            scores = checks.as_tensor(scores, "logits").float().detach()
            graph = checked_graph(graph, scores)
            problems = problems_of(graph, scores, labels, calibration, train, multilabel)
            self.state = self._fitted(graph, problems, multilabel)
        return self

    def _fitted(self, graph: Graph | None, problems: list[Problem], multilabel: bool) -> Fitted:
        first = problems[0]
        shapes = Shapes.of(graph, first.context.logits.shape[1])
        require_memory(self.memory_needed(shapes, first.context), first.labels.device, f"Fitting {self.name}")
        modules = [self._solved(shapes, problem) for problem in problems]
        reads = first.context.reads
        epochs = max(len(problem.history.get("stopping", ())) for problem in problems)
        if multilabel:
            return Fitted(
                ModuleList(modules), dataclasses.replace(shapes, classes=len(modules)), True, reads, epochs
            )
        state = Fitted(modules[0], shapes, False, reads, epochs, first.history)
        state.remember(graph, first.train, first.labels)
        return state

    def predict(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> Prediction:
        """The calibrated `probs`, `logits` and `confidence`, and the method's `details`, from one pass.

        `train` and `known` (labels, -1 where unknown) are for calibrators that read them. On the graph that
        was fitted, both are remembered.
        """
        state, scores = self.fitted, checks.as_scores(logits, probs, multilabel=self.multilabel)
        if isinstance(graph, Graph) and "graph" in state.reads and self.reads_features:
            require_features(self.name, state.shapes, graph)
        return Prediction(scores, state.apply(self.name, graph, scores, train, known), self.multilabel)

    def predict_proba(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
    ) -> Tensor:
        """[N, K] calibrated probabilities: `predict(...).probs`."""
        return self.predict(graph, logits, probs=probs, train=train, known=known).probs

    def save(self, path: str | os.PathLike[str], *, embed_labels: bool = False) -> None:
        """Writes one safetensors file, whole or not at all. It holds no labels unless `embed_labels`."""
        from calkit.calibration.file_format import save_calibrator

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
