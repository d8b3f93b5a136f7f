"""Cross-validation of a module: copies of its weights that train side by side, each without one fold."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Module, Parameter

from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.nn.node_scale import NodeScale

FOLDS = 3
_ENOUGH_HELD_OUT = 1000  # nodes; once the first folds have so many, the others are not run

State = dict[str, Tensor]


def state_of(module: Module) -> State:
    """A copy of what training can change."""
    weights = {
        name: Parameter(p.detach().clone()) for name, p in module.named_parameters() if p.requires_grad
    }
    return weights | {name: buffer.detach().clone() for name, buffer in module.named_buffers()}


def shrunk(module: Module, start: State, trained: State, share: float) -> State:
    """The state that is a `share` of the way from `start` to `trained`.

    A `NodeScale` scales its network's output, which is better than moving the weights towards random ones.
    """
    if not share:
        return start
    scales = {id(part.trained) for part in module.modules() if isinstance(part, NodeScale)}
    moving = [name for name, buffer in module.named_buffers() if id(buffer) in scales]
    moving = moving or [name for name, tensor in start.items() if tensor.is_floating_point()]
    return trained | {name: start[name].detach().lerp(trained[name].detach(), share) for name in moving}


def load_state(module: Module, state: State) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in state:
            tensor.detach().copy_(state[name].detach())


class _Fold(Module):
    def __init__(self, module: Module, training: Batch, held_out: Batch) -> None:
        super().__init__()
        self.batches, self.state = (training, held_out), state_of(module)
        self.reused: dict[Hashable, Any] = {}
        for number, tensor in enumerate(self.state.values()):
            register: Any = self.register_parameter if isinstance(tensor, Parameter) else self.register_buffer
            register(str(number), tensor)


class Folds(Module):
    """It has the weights of all folds, so one loop trains them, and stops on all held-out nodes together."""

    def __init__(self, module: Module, context: Context, nodes: Tensor) -> None:
        super().__init__()
        self.original = (module,)  # in a tuple, so that its own weights are not trained
        self.start = state_of(module)
        fold = (torch.randperm(len(nodes)) % FOLDS).to(nodes.device)
        count = min(FOLDS, math.ceil(_ENOUGH_HELD_OUT * FOLDS / len(nodes)))
        pairs = [Batch.pair(context, nodes[fold != n], nodes[fold == n]) for n in range(count)]
        self.whole = Batch.pair(context, nodes, nodes)
        self.area = self.whole[0]._neighbourhood
        for batch in (batch for pair in pairs for batch in pair):
            batch._neighbourhood = self.area  # each pair has the same nodes, so the graph is cut once
        self.folds: Any = torch.nn.ModuleList(_Fold(module, *pair) for pair in pairs)
        self.training_batches = [training for training, _ in pairs]
        self.held_out_rows = torch.cat([nodes[fold == n] for n in range(count)])

    def train(self, mode: bool = True) -> Self:
        self.original[0].train(mode)
        return self

    def _run(self, fold: _Fold, state: State, batch: Batch) -> Tensor:
        others, self.area.reused = self.area.reused, fold.reused
        try:
            return functional_call(self.original[0], state, (batch,))
        finally:
            self.area.reused = others

    def training_logits(self) -> Iterator[Tensor]:
        """Those of each of `training_batches`."""
        return (self._run(fold, fold.state, fold.batches[0]) for fold in self.folds)

    def held_out_logits(self, change: Callable[[State], State] = lambda state: state) -> Tensor:
        """Those of `held_out_rows`, each from weights that never saw the row, after a `change` to them."""
        logits = [self._run(fold, change(fold.state), fold.batches[1]) for fold in self.folds]
        for fold in self.folds:
            fold.batches[1].penalties.clear()
        return torch.cat(logits)
