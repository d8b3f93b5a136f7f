"""Training a node classifier, on the loop that fits the calibrators."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from calkit import api
from calkit.classifiers.loop import EpochCallback, checked_split, trained
from calkit.classifiers.models import MODELS, Classifier, context_of
from calkit.classifiers.settings import Settings, settings_for
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.nn.batch import Batch
from calkit.nn.training import Schedule
from calkit.ops.replay import is_replayable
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
) -> Classifier:
    """A "gcn", "gat" or "gin" with the weights of its best validation accuracy; `module(graph)` is logits.

    `dataset` selects the GETS paper's settings if it names one of its graphs. `protocol="paper"` trains the
    released code's networks and keeps their last weights. `loss` is cross-entropy by default, `epochs` is the
    most to run, and `on_epoch(epoch, module)` is called in eval mode. Only the two sets' labels are read.
    With `multilabel`, `labels` is [N, classes] of 0, 1 and -1 (missing), and the validation loss decides.
    """
    task = Task.of(multilabel)
    _require_sound(graph, classes, task)
    settings = settings_for(name, dataset, protocol, paper_config, graph.features is None)
    require_memory(_bytes_needed(graph, classes, settings), graph.device, f"Training a {name.upper()}")
    loss = api.loss("nll", multilabel=multilabel) if loss is None else loss
    standard, replay = protocol == "standard", on_epoch is None and is_replayable(loss)
    limits = (
        settings.epochs if epochs is None else epochs,
        settings.patience,
        settings.lr,
        settings.weight_decay,
    )
    schedule = Schedule(*limits, ties_improve=standard, restore=standard, replay=replay)
    with seeded(seed, graph.device):
        context, n = context_of(graph), graph.num_nodes
        train, validation = (rows.to(graph.device) for rows in checked_split(train, validation, n))
        targets, held_out = (
            task.read_labels(labels, rows, n, classes).to(graph.device) for rows in (train, validation)
        )
        model = MODELS[protocol][name](graph, classes, settings).to(graph.device)
        context.adapt(model)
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


def _require_sound(graph: Graph, classes: int, task: Task) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a calkit.Graph, not {type(graph).__name__}.")
    if not task.fewest_columns <= classes <= checks.MAX_CLASSES:
        raise InputError(
            f"classes must be from {task.fewest_columns} to {checks.MAX_CLASSES:,}, but it is {classes}."
        )


def _bytes_needed(graph: Graph, classes: int, settings: Settings) -> float:
    """About: the states, a copy of dense features, the first weights with Adam's copies, and a transpose."""
    dense = graph.num_features if isinstance(graph.features, Tensor) else 0
    states = graph.num_nodes * (3 * settings.layers * settings.hidden + 2 * classes + dense)
    return 4.0 * (states + 5 * (graph.num_features or graph.num_nodes) * settings.hidden + graph.num_edges)


def _error_rate(logits: Tensor, labels: Tensor) -> Tensor:
    """NaN, which never counts as the best, once training has diverged."""
    top, predicted = logits.max(1)
    return (predicted != labels).float().mean().add(top.max(), alpha=0)
