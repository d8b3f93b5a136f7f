"""The sources of evidence by name, for the `evidence` calibrator and as inputs to experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calkit import Batch, Context, spill
from calkit_plugins.sources import lookalikes, neighbours
from calkit_plugins.sources.blocks import Rowwise
from calkit_plugins.sources.known_labels import KnownLabels
from calkit_plugins.sources.newcomers import Newcomers


@dataclass(frozen=True)
class Source:
    """`tables(data)` yields `count` columns [N, K], in which a larger number speaks for a class.

    `at_new` yields their rows for nodes that join the graph, from what `tables` has kept.
    A `fitted` source is a model of all known labels, with each row's own left out.
    """

    tables: Callable[[KnownLabels], Iterator[Rowwise]]
    at_new: Callable[[Newcomers], Iterator[Tensor]]
    count: int = 1
    fitted: bool = False
    needs_features: bool = False
    reads_labels: bool = True

    def columns(self, data: KnownLabels) -> Iterator[Rowwise]:
        """Its columns at the rows of `data`. A job that spills finds them again after a kill."""
        if not spill.current():
            return self._columns(data)
        batch, graph = data.batch, data.batch.graph
        name = f"{self.tables.__name__} {graph.fingerprint} {graph.feature_fingerprint} {data.is_large}"
        inputs = batch.context.logits, batch.rows, data.known, data.originals, data.train
        scaling = torch.as_tensor(data.temperature), torch.as_tensor(data.bias)
        whole = spill.resumed(name, [*inputs, *scaling], lambda: self._stacked(data))
        return (Rowwise(torch.as_tensor, column) for column in whole)

    def _stacked(self, data: KnownLabels) -> Tensor:
        whole = torch.empty(self.count, data.batch.size, data.classes)
        for column, out in zip(self._columns(data), whole, strict=True):
            column.filled(out=out)
        return whole

    def _columns(self, data: KnownLabels) -> Iterator[Rowwise]:
        if data.batch.rows is None:
            return map(data.at_originals, self.tables(data))
        return map(data.at_originals, data.shared(self, lambda: list(self.tables(data))))

    def for_experts(self, context: Context) -> Tensor:
        """[N, count * (K + 1)]: each column, centred, and the lead in it of the classifier's answer.

        An expert passes a node's input on to its neighbours, and with it their labels back to them. So here
        only the labels of training nodes count, on which no expert is trained.
        """
        return context.of_whole_graph(self.tables.__name__, lambda: self._for_experts(context))

    def _for_experts(self, context: Context) -> Tensor:
        answer = context.logits.argmax(1, keepdim=True)
        parts = []
        # An expert's weights are fitted to the very values, which short cuts on large graphs would change.
        data = KnownLabels(Batch(context), thorough=True).of_training_nodes()
        for column in map(Rowwise.filled, self.columns(data)):
            rival = column.scatter(1, answer, -torch.inf).amax(1, keepdim=True)
            parts += [column - column.mean(1, keepdim=True), column.gather(1, answer) - rival]
        return torch.cat(parts, dim=1)


SOURCES = {
    "neighbours": Source(neighbours.neighbours, neighbours.new_neighbours, 2),
    "two_hops": Source(neighbours.two_hops, neighbours.new_two_hops),
    "diffusion": Source(neighbours.diffusion, neighbours.new_diffusion),
    "compatibility": Source(neighbours.compatibility, neighbours.new_compatibility, fitted=True),
    "predictions": Source(neighbours.predictions, neighbours.new_predictions, 3, reads_labels=False),
    "linear": Source(lookalikes.linear, lookalikes.new_linear, fitted=True, needs_features=True),
    "words": Source(lookalikes.words, lookalikes.new_words, fitted=True, needs_features=True),
    "lookalikes": Source(
        lookalikes.lookalikes, lookalikes.new_lookalikes, 2, fitted=True, needs_features=True
    ),
}
