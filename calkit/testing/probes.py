"""What the rules of several kinds of plugin have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from calkit.nn.training import Schedule, passes_of
from calkit.testing.rules import Broken

_EPOCHS_TO_REPLAY = 4


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise Broken(problem)


@contextmanager
def trying(case: str) -> Iterator[None]:
    """Says in any error which input it came from."""
    try:
        yield
    except Exception as error:
        error.add_note(f"With {case}:")
        raise


def require_close(first: Tensor, second: Tensor, problem: str) -> None:
    """Up to the rounding of sums that are taken in another order."""
    require(first.shape == second.shape, f"{problem}: {list(first.shape)} against {list(second.shape)}.")
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-4, equal_nan=True):
        raise Broken(f"{problem}, by up to {float((first - second).detach().abs().max()):.2g}.")


def require_finite(values: Tensor, what: str) -> None:
    require(values.isfinite().all(), f"{what} has NaN or infinity.")


def trainable(module: Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def gradients_of(output: Tensor, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of a random mixture of the outputs, since a plain sum can be constant."""
    if not (wanted and output.requires_grad):
        return {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    total = (output * (0.5 + torch.rand_like(output))).sum()
    return dict(
        zip(wanted, torch.autograd.grad(total, [*wanted.values()], materialize_grads=True), strict=True)
    )


def shaken(module: Module) -> Module:
    """Weights that start at zero would hide what comes before them."""
    with torch.no_grad():
        for parameter in trainable(module).values():
            if not is_lazy(parameter):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def require_gradients(module: Module, output: Callable[[], Tensor]) -> None:
    """A few tries, because a ReLU may be off everywhere by chance."""
    unreached = trainable(module)
    for _ in range(3):
        shaken(module)
        for name, gradient in gradients_of(output(), unreached).items():
            require_finite(gradient, f"The gradient of {name}")
            if gradient.any() or not gradient.numel():
                del unreached[name]
    require(not unreached, f"No gradient reaches {', '.join(unreached)}.")


def require_no_late_state(module: Module, use: Callable[[], Any]) -> None:
    def shapes() -> dict[str, Any]:
        return {name: is_lazy(t) or t.shape for name, t in module.state_dict(keep_vars=True).items()}

    parameters, before = dict(module.named_parameters()), shapes()
    use()
    late = {name for name, shape in shapes().items() if before.get(name) != shape}
    late |= {name for name, tensor in module.named_parameters() if parameters.get(name) is not tensor}
    require(not late, f"A pass created or replaced {', '.join(sorted(late))}.")


def require_same_replayed(make: Callable[[], tuple[Module, Callable[[], Tensor]]]) -> None:
    """`make` gives a new module and what to minimise. The loop would not replay one that fails here."""
    module, value = make()
    if trainable(module):
        passes = passes_of(module, value, value, Schedule(_EPOCHS_TO_REPLAY, None, 0.01, replay=True))
        list(islice(passes.values(), _EPOCHS_TO_REPLAY))
        require(not passes.fault, f"{passes.fault}.")
