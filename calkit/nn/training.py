"""The one training loop: Adam with early stopping."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.adam import adam

from calkit.errors import PluginError
from calkit.ops.backend import runs_natively
from calkit.ops.buffers import recycling
from calkit.ops.replay import Passes


@dataclass(frozen=True)
class Schedule:
    """Training stops after `patience` epochs without a stopping value that is `tolerance` below the best."""

    max_epochs: int
    patience: int | None
    lr: float
    weight_decay: float = 0.0
    tolerance: float = 0.0
    ties_improve: bool = False  # a value equal to the best counts as progress
    least_gain: float | None = None  # the starting weights are kept unless the best beat them by this much
    restore: bool = True  # end with the best weights, not the last
    replay: bool = False  # every epoch runs the same ops, so a recording of one may stand for the rest


class _Adam:
    """torch's fused Adam step. Its optimiser class would first import the compiler, which takes a second."""

    def __init__(self, parameters: list[Tensor], schedule: Schedule) -> None:
        self.parameters = parameters
        self.settings: dict[str, Any] = {
            "lr": schedule.lr,
            "weight_decay": schedule.weight_decay,
            "fused": True,
        }
        self.settings |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        self.means, self.squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self.steps = [torch.zeros((), device=p.device) for p in parameters]

    def step(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        # The fused step pairs elements by their place in memory.
        laid_out = [
            grad if grad.stride() == parameter.stride() else torch.empty_like(parameter).copy_(grad)
            for grad, parameter in zip(grads, self.parameters, strict=True)
        ]
        with torch.no_grad():
            adam(self.parameters, laid_out, self.means, self.squares, [], self.steps, **self.settings)


class Snapshot:
    """A copy of a module's parameters and buffers."""

    def __init__(self, module: Module) -> None:
        self.live = list(module.state_dict().values())
        self.kept = [tensor.clone() for tensor in self.live]

    def take(self) -> None:
        torch._foreach_copy_(self.kept, self.live)

    def restore(self) -> None:
        torch._foreach_copy_(self.live, self.kept)


def passes_of(
    module: Module,
    objective: Callable[..., Tensor],
    stopping: Callable[[], Tensor],
    schedule: Schedule,
    minibatches: Callable[[], Iterable[Any]] | None = None,
) -> Passes:
    parameters = trained_parameters(module)
    optimiser = _Adam(parameters, schedule)

    def train() -> None:
        module.train()
        for loss in [objective()] if minibatches is None else map(objective, minibatches()):
            optimiser.step(loss)

    # The portable ops pass each dropout seed to torch as a constant, so a replay would repeat one mask.
    replay = schedule.replay and parameters[0].is_cpu and runs_natively(parameters[0])
    return Passes(train, partial(_judged, module, stopping), replay, (module, objective, stopping))


@torch.no_grad()
def _judged(module: Module, stopping: Callable[[], Tensor]) -> Tensor:
    module.eval()
    return stopping()


def descend(
    module: Module,
    objective: Callable[..., Tensor],
    stopping: Callable[[], Tensor],
    schedule: Schedule,
    minibatches: Callable[[], Iterable[Any]] | None = None,
) -> list[float]:
    """Trains `module`, and returns the stopping value after each epoch. Lower is better.

    An epoch is a step on `objective()` in training mode, then `stopping()` in eval mode without gradients.
    Reading that value is the only wait for a GPU. With `minibatches`, an epoch has a step on
    `objective(batch)` for each of `minibatches()`.
    """
    if not (parameters := trained_parameters(module)):
        return []
    values: list[float] = []
    # Mini-batches differ in size, so their buffers would pile up and never be reused.
    with nullcontext() if minibatches else recycling(), torch.enable_grad():
        gain = schedule.least_gain
        to_beat = math.inf if gain is None else _judged(module, stopping).item() - gain
        epochs = passes_of(module, objective, stopping, schedule, minibatches).values()
        snapshot, best, waited = Snapshot(module), math.inf, 0
        while len(values) < schedule.max_epochs and waited != schedule.patience:
            values.append(value := next(epochs))
            waited += 1
            if value < best - schedule.tolerance or (schedule.ties_improve and value == best):
                best, waited = value, 0
                if value < to_beat:
                    snapshot.take()
    require_no_late_parameters(module, parameters)
    if schedule.restore:
        snapshot.restore()
    module.eval()
    return values


def trained_parameters(module: Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def require_no_late_parameters(module: Module, trained: list[Tensor]) -> None:
    known = set(map(id, trained))
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and id(parameter) not in known:
            raise PluginError(f"The parameter {name} was created during training. Create it in __init__.")
