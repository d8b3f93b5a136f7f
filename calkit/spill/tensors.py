"""Makes torch put its large results in files, so that the code that runs in memory needs no second form.

torch has no way to replace its allocator on the CPU. So an operation is first run without data, which gives
the size of its result. A large one is then written to a memory-mapped tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from calkit.utils.private_draws import QuickDispatchMode

aten = torch.ops.aten
_GROWTH = 64  # bytes of a result for each entry of an input; smaller inputs are not worth a look
_UNFILLED = {aten.empty, aten.empty_like, aten.new_empty}
_FILLED = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.ones: 1, aten.ones_like: 1}
_FILLED |= {aten.new_ones: 1}
_FULL = {aten.full, aten.full_like, aten.new_full}
_FROM_SIZES = {*_UNFILLED, *_FILLED, *_FULL, aten.arange, aten.rand, aten.randint, aten.repeat_interleave}
# Each of these changes a copy of its first argument.
_ON_A_COPY = {aten.clone: None, aten._to_copy: None, aten.masked_fill: aten.masked_fill_}
_ON_A_COPY |= {aten.index_fill: aten.index_fill_, aten.index_put: aten.index_put_}
_WITH_INDICES = {aten.sort, aten.topk, aten.max, aten.min}
_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class LargeInFiles(QuickDispatchMode):
    """Results of `least` bytes or more come from `allocate`."""

    def __init__(self, allocate: Callable[[int], np.ndarray], least: int) -> None:
        super().__init__()
        self.allocate, self.least = allocate, least

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = _result_without_data(op, args, kwargs) if self._may_be_large(op, args) else None
        if found is None or max(each.nbytes for each in tree_leaves(found)) < self.least:
            return op(*args, **kwargs)
        out = tree_map_only(Tensor, self._like, found)
        if isinstance(out, Tensor):
            self._write(op, args, kwargs, out)
        else:
            _into(op, args, kwargs, *out)
        return out

    def _like(self, like: Tensor) -> Tensor:
        storage = torch.from_numpy(self.allocate(like.nbytes)).untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def _may_be_large(self, op: Any, args: Sequence[Any]) -> bool:
        if not _makes_tensors(op):
            return False
        if op.overloadpacket in _FROM_SIZES:
            return True
        tensors = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg]))
        return sum(each.numel() for each in tensors if isinstance(each, Tensor)) * _GROWTH >= self.least

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> None:
        """For some operations torch's `out=` only copies a finished result, so they are spelt out."""
        name = op.overloadpacket
        if name in _FILLED or name in _FULL:
            out.fill_(_FILLED.get(name, args[-1]))
        elif name in _ON_A_COPY and args[0].shape == out.shape:
            out.copy_(args[0])
            if change := _ON_A_COPY[name]:
                change(out, *args[1:], **kwargs)
        elif op is aten.repeat_interleave.Tensor:
            ends = args[0].cumsum(0, dtype=out.dtype)
            ends = ends[ends < len(out)]
            out.zero_().index_add_(0, ends, torch.ones_like(ends)).cumsum_(0)
        elif torch.Tag.pointwise in op.tags:
            self._by_rows(op, args, kwargs, out)
        elif name not in _UNFILLED:
            _into(op, args, kwargs, out)

    def _by_rows(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> None:
        """torch would first copy whole inputs to their common type."""
        size = math.ceil(len(out) * self.least / out.nbytes)
        args = tree_map_only(Tensor, lambda each: each.expand(out.shape) if each.ndim else each, args)
        for start in range(0, len(out), size):
            rows = slice(start, start + size)
            parts = [each[rows] if isinstance(each, Tensor) and each.ndim else each for each in args]
            _into(op, parts, kwargs, out[rows])


@cache
def _makes_tensors(op: Any) -> bool:
    """New ones, as opposed to views."""
    results = op._schema.returns
    is_covered = len(results) == 1 or op.overloadpacket in _WITH_INDICES
    return is_covered and all(str(each.type) == "Tensor" and each.alias_info is None for each in results)


def _result_without_data(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if its size depends on the data, or if it is not a plain tensor on the CPU."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    is_plain = all(each.is_cpu and each.layout == torch.strided for each in tensors)
    if not is_plain or torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return None
    args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    try:
        return op(*args, **kwargs)
    except (NotImplementedError, RuntimeError):  # the real call reports a true error
        return None


def _into(op: Any, args: Sequence[Any], kwargs: dict[str, Any], *outs: Tensor) -> None:
    if (found := _with_out(op)) is None:
        for out, result in zip(outs, tree_leaves(op(*args, **kwargs)), strict=True):
            out.copy_(result)
    else:
        names = [argument.name for argument in found._schema.arguments]
        given = {name: kwargs[name] for name in kwargs.keys() & names}
        found(*args, **given, **dict(zip(names[-len(outs) :], outs, strict=True)))


@cache
def _with_out(op: Any) -> Any:
    """The form of `op` that has the same arguments, and then one for each result."""

    def inputs(form: Any) -> list[tuple[str, str]]:
        arguments = form._schema.arguments
        return [
            (each.name, str(each.type)) for each in arguments if not (each.is_out or each.name in _OPTIONS)
        ]

    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    writing = (form for form in forms if any(argument.is_out for argument in form._schema.arguments))
    return next((form for form in writing if inputs(form) == inputs(op)), None)
