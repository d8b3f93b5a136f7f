"""Training a node classifier, on the loop that fits the calibrators."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module

from calkit.classifiers.choice import node_classifier
from calkit.classifiers.classifier import Classifier
from calkit.classifiers.loop import EpochCallback, checked_split, new_model, schedule_of, trained
from calkit.classifiers.network import Network, PyGNetwork, context_of
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.context import Context
from calkit.ops.replay import is_replayable
from calkit.registry import Registry, registry_with
from calkit.task import Task
from calkit.utils import checks
from calkit.utils.memory import require_memory
from calkit.utils.torch_state import seeded


def fit_classifier(
    name: str,
    graph: Graph,
    labels: Any,
    classes: int,
    *,
    train: Any,
    validation: Any,
    multilabel: bool = False,
    dataset: str | None = None,
    protocol: str = "standard",
    loss: Module | None = None,
    seed: int = 0,
    paper_config: str = "baseline",
    epochs: int | None = None,
    on_epoch: EpochCallback | None = None,
    plugins: Registry | Iterable[Any] = (),
) -> Network:
    """The named classifier with the weights of its best validation accuracy; `module(graph)` is logits.

    `protocol="paper"` trains the released GETS code's networks, with its settings for `dataset`, and keeps
    their last weights. `loss` is cross-entropy by default, `epochs` is the most to run, and
    `on_epoch(epoch, module)` is called in eval mode. Only the two sets' labels are read.
    With `multilabel`, `labels` is [N, classes] of 0, 1 and -1 (missing), and the validation loss decides.
    """
    task = Task.of(multilabel)
    _require_sound(graph, classes, task)
    registry = registry_with(plugins)
    classifier = node_classifier(registry, name, graph, dataset, protocol, paper_config)
    require_room(classifier, graph, classes)
    loss = registry.loss("nll", multilabel=multilabel) if loss is None else loss
    with seeded(seed, graph.device):
        context, n = context_of(graph.without_weights() if classifier.released else graph), graph.num_nodes
        train, validation = (rows.to(graph.device) for rows in checked_split(train, validation, n))
        targets, held_out = (
            task.read_labels(labels, rows, n, classes).to(graph.device) for rows in (train, validation)
        )
        model = untrained(classifier, context, classes)
        keep_best = not classifier.released
        replay = on_epoch is None and is_replayable(model) and is_replayable(loss)
        schedule = schedule_of(classifier, epochs, ties_improve=keep_best, restore=keep_best, replay=replay)
        training, validating = Batch.pair(context, train, validation)
        error = loss if task.multilabel else _error_rate
        return trained(
            model,
            lambda: loss(model.logits(training), targets),
            lambda: error(model.logits(validating), held_out),
            schedule,
            on_epoch,
        )


def train_classifier(name: str, graph: Graph, labels: Any, classes: int, **options: Any) -> Tensor:
    """The [N, K] logits of `fit_classifier`, which takes the same arguments."""
    return fit_classifier(name, graph, labels, classes, **options)(graph)


def untrained(classifier: Classifier, context: Context, classes: int) -> Network:
    model = new_model(classifier, classifier.build(context.graph, classes))
    network = (model if isinstance(model, Network) else PyGNetwork(model, classes)).to(context.graph.device)
    network.edge_weights = not classifier.released
    context.adapt(network)
    return network


def require_room(classifier: Classifier, graph: Graph, outputs: int) -> None:
    job = f"Training a {classifier.name.upper()}"
    require_memory(_bytes_needed(graph.merged(), outputs, classifier.widths), graph.device, job)


def _require_sound(graph: Graph, classes: int, task: Task) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a calkit.Graph, not {type(graph).__name__}.")
    if not task.fewest_columns <= classes <= checks.MAX_CLASSES:
        raise InputError(
            f"classes must be from {task.fewest_columns} to {checks.MAX_CLASSES:,}, but it is {classes}."
        )


def _bytes_needed(graph: Graph, classes: int, widths: list[int]) -> float:
    """About: the states, a copy of dense features, the first weights with Adam's copies, and a transpose."""
    dense = graph.num_features if isinstance(graph.features, Tensor) else 0
    states = graph.num_nodes * (6 * sum(widths) + 2 * classes + dense)
    return 4.0 * (states + 5 * (graph.num_features or graph.num_nodes) * widths[0] + graph.num_edges)


def _error_rate(logits: Tensor, labels: Tensor) -> Tensor:
    """NaN, which never counts as the best, once training has diverged."""
    top, predicted = logits.max(1)
    return (predicted != labels).float().mean().add(top.max(), alpha=0)
