"""The base class of calibrators: what an author defines, then what a user calls."""

import dataclasses
import os
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor
from torch.nn import Module

from calkit.calibration.examples import Examples, checked_rows
from calkit.calibration.file_format import write_file
from calkit.calibration.mini_batches import size_of, warn_of_a_part
from calkit.calibration.prediction import Prediction
from calkit.calibration.prior import read_prior
from calkit.calibration.problem import Problem
from calkit.calibration.state import Fitted
from calkit.errors import CalibrationWarning, InputError
from calkit.graph import Graph
from calkit.nn.context import Context, Shapes
from calkit.paper import is_released
from calkit.registry import Registry, default_registry
from calkit.registry.configurable import Configurable
from calkit.registry.options import Seed
from calkit.task import Task
from calkit.utils import frames
from calkit.utils.memory import require_memory
from calkit.utils.torch_state import plain_torch, seeded

if TYPE_CHECKING:
    from calkit.serving.scorer import Scorer

# The keys of `history` under which a fit leaves `moved`, and each expert's gain, as single rows.
MOVED, GAIN = "moved", "gain of "


class Calibrator(Configurable):
    """Make one with `calkit.calibrator(name)`. A method subclasses this, and adds `build` and `solve`."""

    seed: Seed = 0
    preset: str | None = None

    plugin_kind: ClassVar[str] = "calibrator"
    needs_graph: ClassVar[bool] = False
    # Whether a graph that it is applied to must have as many features as the fitted one.
    reads_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.metadata: dict[str, Any] = {}  # anything that JSON can hold; it is saved too
        self.state: Fitted | None = None

    # What an author defines or uses

    def build(self, shapes: Shapes) -> Module:
        """A module that maps a `Batch` to calibrated logits, with all its state in parameters and buffers."""
        raise NotImplementedError(f"{self.name} must define build(shapes).")

    def solve(self, module: Any, problem: Problem) -> None:
        """Fits `module` in place."""
        raise NotImplementedError(f"{self.name} must define solve(module, problem).")

    def memory_needed(self, shapes: Shapes, context: Context) -> float:
        """About how many bytes fitting or applying takes, beyond its inputs."""
        return float(context.logits.nbytes)

    @property
    def keeps_predictions(self) -> bool:
        """Whether it promises that no prediction changes."""
        return False

    @property
    def hops(self) -> int | None:
        """How many edges away a node's output reads; None if it does not say. By default its module's."""
        return getattr(self.fitted.modules[0], "hops", None)

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("node",) if self.needs_graph else ("node", "graph", "multilabel", "pair")

    @cached_property
    def registry(self) -> Registry:
        """The one that made this calibrator."""
        return default_registry()

    @property
    def released(self) -> bool:
        """Whether its preset asks for the behaviour of the authors' released code."""
        return is_released(self.preset)

    def delegate(self, spec: str, problem: Problem) -> Any:
        """The module of another registered calibrator, fitted to the same problem."""
        other, context = self.registry.calibrator(spec), problem.context
        shapes = Shapes.of(context.graph if other.needs_graph else None, context.logits.shape[1])
        return other._solved(shapes, dataclasses.replace(problem, history={}))

    def _solved(self, shapes: Shapes, problem: Problem) -> Module:
        module = self.build(shapes)
        if not problem.labels.is_cpu:
            module.to(problem.labels.device)
        if len(problem.calibration):
            problem.context.adapt(module)
            self.solve(module, problem)
            if problem.given_weights is not None and "weights" not in problem.reads:
                raise InputError(f"{self.name} cannot take weights: its solve does not read problem.weights.")
        else:
            message = "A label is missing for every calibration item, so it is not calibrated."
            warnings.warn(message, CalibrationWarning, stacklevel=4)
        return module.eval()

    # What a user calls

    def require_task(self, task: Task) -> None:
        if lacking := [name for name in task.names if name not in self.tasks]:
            raise InputError(
                f"{self.name} cannot calibrate a {lacking[0]} task; it serves: {', '.join(self.tasks)}."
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
        weights: Any = None,
        multilabel: bool = False,
        pairs: Any = None,
    ) -> Self:
        """Fits on the `calibration` nodes. `train` are the classifier's own; both are masks or indices.

        `weights` has a number for each node: how often it counts, if it is a calibration node.
        With [2, M] `pairs` of nodes, all the other arguments but the graph have a row for each pair.
        """
        task = Task.of(multilabel)
        examples = Examples.of(task, graph, logits, probs, labels, calibration, train, weights, pairs)
        state = self.fit_state(examples, examples.problems())
        if self.reads_features:
            state.require_features(graph)
        self.state = state
        return self

    def fit_state(self, examples: Examples, problems: list[Problem]) -> Fitted:
        """The result of a fit to the `problems` of `examples`. The calibrator itself stays as it is."""
        task, graph, first = examples.task, examples.any_graph, problems[0]
        if task != Task():
            self.require_task(task)
        if graph is None and self.needs_graph:
            raise InputError(f"{self.name} needs a graph, but it was given None.")
        with seeded(self.seed, examples.logits.device, private=True):
            problems = [problem.for_modules(edge_weights=not self.released) for problem in problems]
            seen = graph.without_weights() if graph and self.released else graph
            shapes = Shapes.of(seen, examples.logits.shape[1], task.rows == "pair")
            part = self._require_memory(shapes, problems[0].context, "Fitting")
            modules = [self._solved(part, problem) for problem in problems]
            shares = [problem.class_shares().tolist() for problem in problems]
        epochs = max(len(problem.history.get("stopping", ())) for problem in problems)
        state = Fitted(self.name, task, modules, shapes, first.context.reads, shares, epochs)
        state.edge_weights = not self.released
        if graph is not None and "graph" in state.reads:
            state.graph_size = size_of(graph)
        if not task.multilabel:
            state.history = first.history
            state.remember(examples.graph, first.train, first.labels)
        return state

    def _require_memory(self, shapes: Shapes, context: Context, job: str) -> Shapes:
        """The shapes of one part of the task."""
        part = dataclasses.replace(shapes, classes=context.logits.shape[1])
        require_memory(self.memory_needed(part, context), context.logits.device, f"{job} {self.name}")
        return part

    def predict(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        prior: Any = None,
        pairs: Any = None,
    ) -> Prediction:
        """The calibrated `probs`, `logits` and `confidence`, and the method's `details`, from one pass.

        `train` and `known` (labels, -1 where unknown) are for calibrators that read them. On the graph that
        was fitted, both are remembered. `prior` has the class shares here, if they are not those of the
        calibration nodes; "estimate" finds them from the predictions. `pairs` are as in `fit`.
        """
        arguments = {"probs": probs, "train": train, "known": known, "prior": prior, "pairs": pairs}
        return self.applied(graph, logits, **arguments)[0]

    def applied(
        self,
        graph: Graph | None,
        logits: Any,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        prior: Any = None,
        pairs: Any = None,
        keep: bool = False,
    ) -> tuple[Prediction, Tensor, list[Context]]:
        """`predict`, with the checked scores and the contexts. If `keep`, those get what new nodes read."""
        state, given = self.fitted, logits if probs is None else probs
        scores = state.task.read_scores(logits, probs)
        (known,), (train,) = frames.aligned(given, known=known), frames.aligned_nodes(given, train=train)
        if self.reads_features:
            state.require_features(graph)
        with plain_torch(scores.device):
            priors = None if prior is None else read_prior(state.task, prior, scores.shape[1])
            graph, links = checked_rows(graph, pairs, scores, given)
            contexts = state.contexts(graph, scores, train, known, links)
            self._require_memory(state.shapes, state.for_module(contexts[0]), "Applying")
            for context in contexts if keep else ():
                state.for_module(context).kept = {}
            outputs = state.outputs(contexts)
            if graph is not None and state.graph_size is not None:
                warn_of_a_part(self.name, graph, state.graph_size)
            if priors is not None:
                outputs, prior = state.under_prior(outputs, contexts, priors)
        return Prediction(state.task, scores, state.task.join(outputs), prior), scores, contexts

    def predict_proba(self, graph: Graph | None, logits: Any = None, **arguments: Any) -> Tensor:
        """[N, K] calibrated probabilities: `predict(...).probs`."""
        return self.predict(graph, logits, **arguments).probs

    def prepare(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        prior: Any = None,
    ) -> "Scorer":
        """One pass, as in `predict`. The scorer then answers for the graph's nodes, and for new ones."""
        from calkit.serving.preparing import scorer_of

        return scorer_of(self, graph, logits, prior, probs=probs, train=train, known=known)

    def save(self, path: str | os.PathLike[str], *, embed_labels: bool = False) -> None:
        """Writes one safetensors file, whole or not at all. It holds no labels unless `embed_labels`."""
        write_file(path, *self.fitted.stored(self, self.metadata, embed_labels))

    @property
    def fitted(self) -> Fitted:
        if self.state is None:
            raise InputError(f"{self.name} is not fitted yet: call fit first.")
        return self.state

    @property
    def module(self) -> Any:
        """What `build` made; for a multi-label task, a list with one for each label."""
        return self.fitted.module

    @property
    def shapes(self) -> Shapes:
        return self.fitted.shapes

    @property
    def multilabel(self) -> bool:
        return self.fitted.task.multilabel

    @property
    def epochs(self) -> int:
        """The number of epochs run; 0 for an exact solver."""
        return self.fitted.epochs

    @property
    def history(self) -> dict[str, Tensor]:
        return self.fitted.history

    @property
    def moved(self) -> float | None:
        """The mean total-variation distance from the start's probabilities, on the calibration nodes.

        It is 0 if the fit stayed at its start, which is temperature scaling, and None if it has none.
        """
        return self.history[MOVED].item() if MOVED in self.history else None

    @property
    def expert_gains(self) -> dict[str, float]:
        """For each expert of a mixture, the rise in held-out loss without it."""
        gains = {key: rows for key, rows in self.history.items() if key.startswith(GAIN)}
        return {key.removeprefix(GAIN): rows.item() for key, rows in gains.items()}

    @property
    def expert_names(self) -> list[str]:
        return [name for part in self.module.modules() for name in getattr(part, "expert_names", ())]
