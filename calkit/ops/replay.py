"""Runs the passes of an epoch again from a recording, without the modules, checks and autograd that made it.

On a small graph those cost more than the arithmetic. A recording keeps every tensor of the epoch, so a pass
becomes a flat list of torch ops and kernels that write to the same places each time. It is used only if

1. no changing tensor's value reached Python, where a branch could depend on it later (`dataflow`),
2. the modules' Python state stayed as it was, so no counter can matter later (`python_state`), and
3. with the next epoch's weights, it gives the same bits as the ordinary epoch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from calkit.ops.dataflow import Dataflow, Unrepeatable, tensors_in
from calkit.ops.python_state import PythonState
from calkit.ops.replay_steps import step_of
from calkit.utils.private_draws import QuickDispatchMode

# A larger epoch gains little, and keeping all its tensors would raise the peak.
_MOST_BYTES = 128 << 20
_recording: ContextVar["_Tape | None"] = ContextVar("recording", default=None)


def each_pass(function: Callable[..., Any], *arguments: Any) -> None:
    """Calls `function` now and at this point of every replay, when tensor arguments have their new values."""
    tape = _recording.get()
    if tape is None or tape.paused:
        function(*arguments)
    else:
        tape.call(function, arguments)


def is_replayable(module: Any) -> bool:
    """Whether the module says that all its passes run the same ops, with no effects outside tensors."""
    return bool(getattr(module, "replayable", False))


class Passes:
    """A training pass and a stopping pass that take turns, and are replayed once that has proved safe.

    `owners` are the objects whose code the passes run. `fault` says how they broke the promise of replay.
    """

    def __init__(
        self, train: Callable[[], None], judge: Callable[[], Tensor], replay: bool, owners: Any = ()
    ) -> None:
        self._train, self._judge, self._replay, self._owners = train, judge, replay, owners
        self.fault = ""

    def values(self) -> Iterator[float]:
        """The stopping value after each epoch, without end."""
        train, judge = self._train, self._judge
        train()
        if self._replay:
            # The first passes fill caches. A training pass shares the work of the stopping pass before it.
            yield judge().item()
            train()
            if tapes := (yield from self._proven_tapes()):
                judge, train = (tape.play for tape in tapes)
        while True:
            yield judge().item()
            train()

    def _proven_tapes(self) -> Any:
        """Yields the values of two ordinary epochs: one is recorded, and the next checks the recording."""
        flow, state = Dataflow(_MOST_BYTES), PythonState(self._owners)
        judge, train = tapes = _Tape(flow, state), _Tape(flow, state)
        yield judge.record(self._judge).item()
        train.record(self._train)
        if state.has_changed():
            self.fault = "A pass changes state that is kept in Python"
        elif flow.lets_changing_values_out():
            self.fault = "A pass reads a changing tensor's value in Python"
        expected = None if self.fault or not flow.repeatable else _rehearsal(tapes, flow)
        if expected is None:
            return None
        value = self._judge().clone()
        yield value.item()
        self._train()
        if all(map(torch.equal, expected, [value, *flow.carried()])):
            return tapes
        self.fault = "A replayed epoch differs from an ordinary one"
        return None


def _rehearsal(tapes: tuple["_Tape", "_Tape"], flow: Dataflow) -> list[Tensor] | None:
    """The stopping value and the state that a replayed epoch gives; None if it fails. It leaves no trace."""
    with flow.undone():
        try:
            value = tapes[0].rehearse().clone()
            tapes[1].rehearse()
        except Exception:
            return None
        return [value, *(tensor.clone() for tensor in flow.carried())]


class _Tape(QuickDispatchMode):
    def __init__(self, flow: Dataflow, state: PythonState) -> None:
        super().__init__()
        self.flow, self.state, self.paused = flow, state, False
        self.steps: list[Callable[[], Any]] = []
        self.side_effects: set[Callable[[], Any]] = set()

    def record(self, function: Callable[[], Any]) -> Any:
        token = _recording.set(self)
        try:
            with self.flow.watching(lambda: self.paused), self:
                self.result = function()
        finally:
            _recording.reset(token)
        return self.result

    def play(self) -> Any:
        with torch.no_grad():
            for step in self.steps:
                step()
        return self.result

    def rehearse(self) -> Any:
        """`play` without the side effects, which the ordinary pass is about to have."""
        with torch.no_grad():
            for step in self.steps:
                if step not in self.side_effects:
                    step()
        return self.result

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        step = partial(function, *arguments)
        with self._pause():
            step()
            if not self.flow.repeatable:
                return
            self.steps.append(step)
            if str(getattr(function, "__module__", "")).startswith(("calkit.ops.", "calkit._native")):
                self.flow.note_kernel(list(tensors_in(arguments)))
            else:
                self.side_effects.add(step)
                self.state.allow_logs(step)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, in_call = kwargs or {}, self.paused
        with self._pause():
            result = op(*args, **kwargs)
            try:
                if self.flow.repeatable:
                    self.flow.note(op, args, kwargs, result, in_call)
                    if not in_call and (step := step_of(op, args, kwargs, result)):
                        self.steps.append(step)
            except Unrepeatable:
                self.flow.give_up()
                self.steps.clear()
        return result
