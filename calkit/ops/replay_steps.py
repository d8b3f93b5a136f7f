"""From an op that has just run to a call that repeats it into the same memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from calkit.ops.dataflow import memory_of, tensors_in

_CREATION_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")


def step_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], Any] | None:
    """None if the op only names memory, as views and `empty` do, or gives no tensor."""
    args, kwargs, outputs = _pinned(args), _pinned(kwargs), _pinned(list(tensors_in(result)))
    if op is torch.ops.aten.lift_fresh.default:
        # torch.tensor(...) is filled before any op sees it, and the pass may go on to change it in place.
        owns_memory = result.untyped_storage().resizable()
        return partial(outputs[0].copy_, outputs[0].clone()) if owns_memory else None
    inputs = set(map(memory_of, tensors_in([args, kwargs])))
    if all(memory_of(tensor) in inputs for tensor in outputs):
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        return partial(op._op, *args, **kwargs) if writes else None
    if "empty" in op.name():
        return None
    variant, names = _out_variant(op)
    if variant is None or len(names) != len(outputs):
        return lambda: torch._foreach_copy_(outputs, list(tensors_in(op(*args, **kwargs))))
    accepted = {argument.name for argument in variant._schema.arguments}
    options = {name: value for name, value in kwargs.items() if name in accepted}
    return partial(variant._op, *args, **options, **dict(zip(names, outputs, strict=True)))


@cache
def _out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload that does the same into given tensors, and those arguments' names."""

    # Losses such as mse_loss use their `out` as room for every element before they reduce.
    if any(argument.name == "reduction" for argument in op._schema.arguments) and "nll_loss" not in op.name():
        return None, []

    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = [a for a in overload._schema.arguments if not a.is_out]
        return [
            (a.name, str(a.type)) for a in arguments if not (a.kwarg_only and a.name in _CREATION_OPTIONS)
        ]

    for variant in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        outs = [argument for argument in variant._schema.arguments if argument.is_out]
        fits = outs and all(str(out.type) == "Tensor" for out in outs) and inputs(variant) == inputs(op)
        # A generated variant makes a new tensor anyway, and may not keep the result's dtype.
        if fits and torch.Tag.generated not in variant.tags:
            return variant, [out.name for out in outs]
    return None, []


def _pinned(value: Any) -> Any:
    """Aliases outside autograd, which keep their present shape."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    if isinstance(value, dict):
        return {name: _pinned(item) for name, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value
