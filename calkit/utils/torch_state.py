"""Keeps torch's global settings out of calkit's results, and calkit's out of the caller's program."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from calkit.utils.private_draws import has_private_draws, private_draws

# All threads share torch's generators and its default dtype.
_GLOBAL_STATE = threading.RLock()


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Runs the block with torch's defaults: gradients on, no autocast, and new tensors float32 on the CPU."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.enter_context(_GLOBAL_STATE)
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def seeded(seed: int, device: torch.device, *, private: bool = False) -> Iterator[None]:
    """`plain_torch` with seeded random numbers, which leave the caller's own alone. Threads take turns.

    With `private`, other threads' draws change nothing either. That is not for users' classifiers, which
    often call `torch.manual_seed` themselves, and would then behave otherwise beside a thread.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    # Both ways draw the same numbers. Private generators cost a little on every call of torch.
    draws = (
        private_draws if (private and threading.active_count() > 1) or has_private_draws() else _global_draws
    )
    with _GLOBAL_STATE, plain_torch(device), draws(generators, seed):
        yield


@contextmanager
def _global_draws(generators: list[torch.Generator], seed: int) -> Iterator[None]:
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
