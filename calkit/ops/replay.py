"""Runs the passes of an epoch again from a recording, without the modules, checks and autograd that made it.

On a small graph those cost more than the arithmetic. A recording keeps every tensor of the epoch, so a pass
becomes a flat list of torch ops and kernels that write to the same places each time.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from calkit.errors import PluginError

# A larger epoch gains little, and keeping all its tensors would raise the peak.
_MOST_BYTES = 128 << 20
_CREATION_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")
_recording: ContextVar["_Tape | None"] = ContextVar("recording", default=None)


def each_pass(function: Callable[..., Any], *arguments: Any) -> None:
    """Calls `function` now and at this point of every replay, when tensor arguments have their new values."""
    tape = _recording.get()
    if tape is None or tape.paused:
        function(*arguments)
        return
    tape.paused = True
    try:
        function(*arguments)
    finally:
        tape.paused = False
    tape.steps.append(partial(function, *arguments))


def is_replayable(module: Any) -> bool:
    """Whether the module says that all its passes run the same ops, with no effects outside tensors."""
    return bool(getattr(module, "replayable", False))


class Passes:
    """Two functions that take turns. After a few rounds, both are recorded and from then on replayed."""

    def __init__(self, train: Callable[[], None], judge: Callable[[], Tensor], replay: bool) -> None:
        self._functions = {"train": train, "judge": judge}
        self._tapes: dict[str, _Tape] = {}
        # Three passes fill caches. Then come a stopping pass and the training pass that shares its work.
        self._plan = [False, False, False, True, True] if replay else []
        self.replaying = False

    def run(self, name: str) -> Any:
        if self.replaying:
            return self._tapes[name].play()
        if not (self._plan and self._plan.pop(0)):
            return self._functions[name]()
        tape = self._tapes[name] = _Tape(_MOST_BYTES - sum(tape.size for tape in self._tapes.values()))
        result = tape.record(self._functions[name])
        if not tape.sound:
            self._plan, self._tapes = [], {}
        self.replaying = len(self._tapes) == 2
        return result


class _Tape(TorchDispatchMode):
    def __init__(self, room: int) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.room, self.size, self.sound, self.paused = room, 0, True, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first recorded op imports the compiler, which takes a second.
        return False

    def record(self, function: Callable[[], Any]) -> Any:
        token = _recording.set(self)
        try:
            with self:
                self.result = function()
        finally:
            _recording.reset(token)
        return self.result

    def play(self) -> Any:
        with torch.no_grad():
            for step in self.steps:
                step()
        return self.result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.paused:
            return result
        if not op._schema.is_mutable and (not op.is_view or op is torch.ops.aten.lift_fresh.default):
            self.size += sum(tensor.nbytes for tensor in _tensors(result))
        if self.size > self.room or torch.Tag.dynamic_output_shape in op.tags:
            self.steps, self.sound, self.paused = [], False, True
        elif step := _step(op, _pinned(args), _pinned(kwargs or {}), _pinned(result)):
            self.steps.append(step)
        return result


def _step(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], Any] | None:
    """What repeats the op into the same memory; None if it only names memory, as views and `empty` do."""
    if op._schema.is_mutable:
        return None if torch.Tag.inplace_view in op.tags else partial(op._op, *args, **kwargs)
    outputs = list(_tensors(result))
    if not outputs:
        return partial(_require_unchanged, partial(op._op, *args, **kwargs), result)
    inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
    if "empty" in op.name() or all(tensor.untyped_storage().data_ptr() in inputs for tensor in outputs):
        return None
    variant, names = _out_variant(op)
    if variant is None or len(names) != len(outputs):
        return lambda: torch._foreach_copy_(outputs, list(_tensors(op(*args, **kwargs))))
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


def _require_unchanged(read: Callable[[], Any], recorded: Any) -> None:
    if read() != recorded:
        raise PluginError("A module is marked replayable, but reads a changing tensor's value in Python.")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _pinned(value: Any) -> Any:
    """Aliases outside autograd, which keep their present shape."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    if isinstance(value, dict):
        return {name: _pinned(item) for name, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value
