"""Which memory the ops of a recorded epoch read and write, and what of it reaches Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from calkit.utils.private_draws import has_private_draws

# They hand out a tensor's values without an op that a recording would see.
_EXPORTS = frozenset({
    "numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "__repr__",
    "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_",
})  # fmt: skip
# They copy the values of the tensors in a list in the same way.
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


class Unrepeatable(Exception):
    """An op that a recording cannot stand for."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    if not _is_plain(tensor):
        raise Unrepeatable
    return tensor.untyped_storage().data_ptr()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided and not tensor.is_nested


class Dataflow:
    """`room` is how many bytes of new tensors the epoch may make."""

    def __init__(self, room: int) -> None:
        self.room, self.repeatable = room, True
        self._ops: list[tuple[set[int], set[int]]] = []  # the memory that each reads, and that it writes
        self._made: dict[int, Tensor] = {}  # kept, so that no address is used twice
        self._borrowed: set[int] = set()  # NumPy's memory, of which no op has set the contents
        self._changing: set[int] = set()
        self._exported: list[Tensor] = []
        self._carried: dict[int, Tensor] = {}
        self._generators: set[torch.Generator] = set()

    def give_up(self) -> None:
        self.repeatable, self._made, self._changing = False, {}, set()

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, in_call: bool) -> None:
        """`in_call`: the op is part of a function that every replay calls, so Python may read its result."""
        inputs, outputs = list(tensors_in([args, kwargs])), list(tensors_in(result))
        read, written = set(map(memory_of, inputs)), _written(op, args, kwargs)
        lifted = op is torch.ops.aten.lift_fresh.default
        made = {memory: each for each in outputs if (memory := memory_of(each)) not in read or lifted}
        for tensor in written:
            self._note_write(tensor)
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
            if has_private_draws() and not given:
                raise Unrepeatable  # it draws from a generator that cannot be seen here, and so not put back
            self._generators.update(given or [torch.default_generator])
            self._changing.update(made, map(memory_of, written))
        self._made |= made
        if in_call:
            self._changing.update(map(memory_of, written))
            return
        self._ops.append((read, {*made, *map(memory_of, written)}))
        if lifted and not result.untyped_storage().resizable():
            self._borrowed.update(made)
        if not outputs and not written and op is not torch.ops.aten.is_same_size.default:
            self._exported += inputs
        self.room -= sum(tensor.nbytes for tensor in made.values())
        if self.room < 0 or _shape_depends_on_values(op, inputs):
            raise Unrepeatable

    def _note_write(self, tensor: Tensor) -> None:
        memory = memory_of(tensor)
        if memory in self._borrowed:
            raise Unrepeatable
        if memory not in self._made:
            self._changing.add(memory)
            self._carried[memory] = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())

    def note_kernel(self, operands: list[Tensor]) -> None:
        """A kernel writes only to tensors of this epoch, but to any of them."""
        written = self._made.keys() & map(memory_of, operands)
        self._changing |= written
        self._borrowed -= written

    def watching(self, paused: Callable[[], bool]) -> TorchFunctionMode:
        return _Exports(
            lambda tensors: self._exported.extend(tensors if self.repeatable and not paused() else ())
        )

    def lets_changing_values_out(self) -> bool:
        changing = set(self._changing)
        for read, written in self._ops:
            if read & changing:
                changing |= written
        return any(_is_plain(each) and memory_of(each) in changing for each in self._exported)

    def carried(self) -> list[Tensor]:
        """The bytes that an epoch hands to the next: weights, buffers, and the optimiser's state."""
        return list(self._carried.values())

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Puts those bytes and the random generators back after the block."""
        contents = [tensor.clone() for tensor in self.carried()]
        states = [generator.get_state() for generator in self._generators]
        try:
            yield
        finally:
            for tensor, content in zip(self.carried(), contents, strict=True):
                tensor.copy_(content)
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)


def _shape_depends_on_values(op: Any, inputs: list[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places = _written_arguments(op)
    return list(tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places]))


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    # Batch normalisation updates its running statistics, though its schema does not say so.
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write and torch.Tag.inplace_view not in op.tags)
        or argument.name.startswith("running_")
    ]


class _Exports(TorchFunctionMode):
    def __init__(self, report: Callable[[Iterator[Tensor]], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EXPORTS:
            self.report(tensors_in(args))
        elif name in _CONSTRUCTORS:
            self.report(tensors_in([each for each in args if isinstance(each, list | tuple)]))
        return function(*args, **(kwargs or {}))
