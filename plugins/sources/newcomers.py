"""What the sources of evidence read for new nodes: a last hop over the tables that were kept."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from calkit import Csr, NewNodes
from calkit_plugins.sources.embedding import Standardising, tf_idf
from calkit_plugins.sources.known_labels import KnownLabels, damped, one_hot


def keep_nodes(data: KnownLabels) -> None:
    if data.batch.kept is not None:
        data.batch.keep(known=data.known, degree=data.degree, probs=data.probs.filled())


@dataclass
class Newcomers:
    """The counterpart of `KnownLabels`. Names that start with "their" have a row for each edge."""

    new: NewNodes
    log_probs: Tensor

    @cached_property
    def weights(self) -> Tensor:
        """[E, 1]."""
        given = self.new.weights
        return self.log_probs.new_ones(len(self.new.owners), 1) if given is None else damped(given)[:, None]

    @cached_property
    def degree(self) -> Tensor:
        return self.new.total(self.weights)

    @cached_property
    def their_degree(self) -> Tensor:
        """With the new edge."""
        return self.new.at_neighbours("degree").add_(self.weights)

    @cached_property
    def loop(self) -> Tensor:
        """The self loop's entry in `spreading`."""
        return (self.degree + 1).reciprocal_()

    @cached_property
    def scale(self) -> Tensor:
        return self.loop.sqrt()

    @cached_property
    def their_scale(self) -> Tensor:
        return (self.their_degree + 1).rsqrt_()

    @cached_property
    def spreading(self) -> Tensor:
        return self.sent(self.scale).mul_(self.their_scale)

    @cached_property
    def their_labels(self) -> Tensor:
        return one_hot(self.new.at_neighbours("known"), self.log_probs.shape[1])

    @cached_property
    def their_probs(self) -> Tensor:
        return self.new.at_neighbours("probs")

    @cached_property
    def votes(self) -> Tensor:
        return self.around(self.their_labels)

    @cached_property
    def balanced(self) -> Tensor:
        """The features, or the entries of sparse ones, scaled as the graph's were."""
        features, kept = self.new.features, self.new.kept
        assert features is not None
        if isinstance(features, Csr):
            return tf_idf(features, kept["word_weights"])
        return Standardising(kept["feature_mean"], kept["feature_scale"])(features)

    def features_times(self, matrix: Tensor, scaled: Tensor) -> Tensor:
        """features @ matrix, with the values of `scaled`. For a few rows, torch's kernel starts soonest."""
        rows = self.new.features
        if not isinstance(rows, Csr):
            return scaled @ matrix
        return torch.embedding_bag(matrix, rows.indices, rows.offsets[:-1].int(), False, 0, False, scaled)[0]

    def around(self, values: Tensor) -> Tensor:
        """The weighted sum of the neighbours' values."""
        return self.new.total(values if self.new.weights is None else values * self.weights)

    def spread(self, values: Tensor) -> Tensor:
        """The neighbours' part of a product with `spreading`."""
        return self.new.total(values * self.spreading)

    def sent(self, values: Tensor) -> Tensor:
        """What each edge carries to its neighbour, of values with a row for each new node."""
        sent = values.index_select(0, self.new.owners)
        return sent if self.new.weights is None else sent.mul_(self.weights)
