"""The side of a calibrator that its author sees: the options, `build` and `solve`."""

import dataclasses
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from torch.nn import Module

from calkit.calibration.problem import Problem
from calkit.errors import CalibrationWarning
from calkit.nn.context import Context, Shapes
from calkit.registry.options import Seed

if TYPE_CHECKING:
    from calkit.registry import Registry


@dataclass_transform(kw_only_default=True)
@dataclasses.dataclass(kw_only=True, eq=False)
class Method:
    """A subclass is a dataclass, and its fields are its options."""

    seed: Seed = 0
    preset: str | None = None

    needs_graph: ClassVar[bool] = False
    # Whether a graph that it is applied to must have as many features as the fitted one.
    reads_features: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    @cached_property
    def name(self) -> str:
        """The name that it is registered under."""
        return type(self).__name__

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
        problem.context.adapt(module)
        self.solve(module, problem)
        return module.eval()
