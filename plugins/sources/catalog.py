"""The sources of evidence by name, for the `evidence` calibrator and as inputs to experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calkit import Batch, Context
from calkit_plugins.sources import lookalikes, neighbours
from calkit_plugins.sources.known_labels import KnownLabels


@dataclass(frozen=True)
class Source:
    """`columns(data)` yields `count` tensors [rows, K], in which a larger number speaks for a class.

    A `fitted` source is a model of all known labels, with each row's own left out.
    """

    columns: Callable[[KnownLabels], Iterator[Tensor]]
    count: int = 1
    fitted: bool = False
    needs_features: bool = False
    reads_labels: bool = True

    def for_experts(self, context: Context) -> Tensor:
        """[N, count * (K + 1)]: each column, centred, and the lead in it of the classifier's answer.

        An expert passes a node's input on to its neighbours, and with it their labels back to them. So here
        only the labels of training nodes count, on which no expert is trained.
        """
        answer = context.logits.argmax(1, keepdim=True)
        parts = []
        for column in self.columns(KnownLabels(Batch(context)).of_training_nodes()):
            rival = column.scatter(1, answer, -torch.inf).amax(1, keepdim=True)
            parts += [column - column.mean(1, keepdim=True), column.gather(1, answer) - rival]
        return torch.cat(parts, dim=1)


SOURCES = {
    "neighbours": Source(neighbours.neighbours, 2),
    "two_hops": Source(neighbours.two_hops),
    "diffusion": Source(neighbours.diffusion),
    "compatibility": Source(neighbours.compatibility, fitted=True),
    "predictions": Source(neighbours.predictions, 3, reads_labels=False),
    "linear": Source(lookalikes.linear, fitted=True, needs_features=True),
    "words": Source(lookalikes.words, fitted=True, needs_features=True),
    "lookalikes": Source(lookalikes.lookalikes, 2, fitted=True, needs_features=True),
}
