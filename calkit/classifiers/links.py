"""Training a link predictor: a network embeds the nodes, and a pair's score is a dot product."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from calkit.classifiers.choice import link_classifier
from calkit.classifiers.loop import EpochCallback, schedule_of, trained
from calkit.classifiers.network import Network, context_of
from calkit.classifiers.training import require_room, untrained
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.pairs import undirected_edges
from calkit.metrics import evaluate
from calkit.nn.batch import Batch
from calkit.ops import pair_products
from calkit.registry import Registry, registry_with
from calkit.utils import checks
from calkit.utils.torch_state import seeded

_MOST_EDGES = 1 << 15  # in an epoch


class LinkNetwork(Module):
    """`network(graph, pairs)` gives the log-odds of an edge for each of the [2, M] pairs."""

    def __init__(self, encoder: Network) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, graph: Graph, pairs: Any) -> Tensor:
        return pair_products(self.encoder(graph), pairs)


def fit_links(
    name: str,
    graph: Graph,
    pairs: Any,
    labels: Any,
    *,
    loss: Module | None = None,
    epochs: int | None = None,
    seed: int = 0,
    on_epoch: EpochCallback | None = None,
    plugins: Registry | Iterable[Any] = (),
) -> LinkNetwork:
    """Learns to tell the graph's edges from as many random pairs, which are drawn anew in each epoch.

    The validation `pairs`, with `labels` of 0 and 1, choose the epoch by their ROC AUC.
    """
    registry = registry_with(plugins)
    classifier = link_classifier(registry, name, graph)
    pairs = checks.as_pairs(pairs, graph.num_nodes).to(graph.device)
    labels = checks.as_labels(labels, None, pairs.shape[1], 2)
    if len(labels.unique()) < 2 or not graph.cached(undirected_edges).nnz:
        raise InputError("A link predictor needs a graph with edges, and validation pairs of both labels.")
    criterion, width = registry.loss("nll") if loss is None else loss, classifier.widths[-1]
    require_room(classifier, graph, width)
    with seeded(seed, graph.device):
        batch = Batch(context_of(graph))
        model = LinkNetwork(untrained(classifier, batch.context, width))
        return trained(
            model,
            lambda: criterion(*_sampled(graph, model.encoder.logits(batch))),
            lambda: _ranking_error(pair_products(model.encoder.logits(batch), pairs), labels),
            schedule_of(classifier, epochs),
            on_epoch,
        )


def _sampled(graph: Graph, states: Tensor) -> tuple[Tensor, Tensor]:
    """The [rows, 2] logits and the labels of some edges, and of as many random pairs."""
    edges = graph.cached(undirected_edges)
    count = min(edges.nnz // 2, _MOST_EDGES)
    chosen = torch.randint(edges.nnz, (count,)).to(graph.device)
    positives = torch.stack(
        [torch.searchsorted(edges.offsets, chosen, right=True) - 1, edges.indices[chosen]]
    )
    pairs = torch.cat([torch.randint(graph.num_nodes, (2, count)).to(graph.device), positives], dim=1)
    scores = pair_products(states, pairs)[:, None]
    return pad(scores, (1, 0)), torch.arange(2 * count, device=graph.device) // count


def _ranking_error(scores: Tensor, labels: Tensor) -> Tensor:
    if not scores.abs().max() < checks.MAX_LOGIT:
        return torch.tensor(math.nan)
    return torch.tensor(1 - evaluate(labels, logits=scores, metrics="roc_auc")["roc_auc"])
