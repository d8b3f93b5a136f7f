"""Gives one thread random generators of its own. torch's default ones are shared by all threads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# torch's functions that may draw. Only those go through the dispatcher's mode, which is slow.
_MAY_DRAW = re.compile(
    "rand|dropout|normal_?$|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy|gamma|dirichlet"
    "|gumbel|rrelu|orthogonal|sparse_$|fractional|attention|lstm|gru|rnn"
)
# For each default generator, the one that stands in for it.
_private: ContextVar[dict[torch.Generator, torch.Generator] | None] = ContextVar("generators", default=None)


def has_private_draws() -> bool:
    return _private.get() is not None


@contextmanager
def private_draws(defaults: list[torch.Generator], seed: int) -> Iterator[None]:
    """In the block, what would come from one of `defaults` comes from a new generator with this seed."""
    token = _private.set({each: torch.Generator(each.device).manual_seed(seed) for each in defaults})
    try:
        with _Drawing():
            yield
    finally:
        _private.reset(token)


class _Drawing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(getattr(function, "__name__", "")):
            return function(*args, **(kwargs or {}))
        with _WithGenerator():
            return function(*args, **(kwargs or {}))


@cache
def _may_draw(name: str) -> bool:
    return _MAY_DRAW.search(name.partition(".")[0]) is not None


class QuickDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first op imports the compiler, which takes a second.
        return False


class _WithGenerator(QuickDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        if torch.Tag.nondeterministic_seeded not in op.tags or any(
            isinstance(a, torch.Generator) for a in given
        ):
            return op(*args, **kwargs)
        device = kwargs.get("device") or next((a.device for a in given if isinstance(a, torch.Tensor)), "cpu")
        for default, own in (_private.get() or {}).items():
            if default.device.type == torch.device(device).type:
                return _drawn(op, args, kwargs, default, own)
        return op(*args, **kwargs)


def _drawn(op: Any, args: Any, kwargs: Any, default: torch.Generator, own: torch.Generator) -> Any:
    if variant := _taking_generator(op):
        return variant(*args, **kwargs | {"generator": own})
    # A few ops take no generator, so the default one is borrowed for just this call.
    state = default.get_state()
    try:
        default.set_state(own.get_state())
        return op(*args, **kwargs)
    finally:
        own.set_state(default.get_state())
        default.set_state(state)


@cache
def _taking_generator(op: Any) -> Any:
    """The overload that has the op's arguments and a generator, if there is one."""

    def names(overload: Any) -> set[tuple[str, str]]:
        return {(a.name, str(a.type)) for a in overload._schema.arguments}

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (each for each in overloads if names(each) == names(op) | {("generator", "Optional[Generator]")}),
        None,
    )
