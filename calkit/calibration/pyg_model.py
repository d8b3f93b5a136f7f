"""A PyG model and its calibrator as one module."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calkit.calibration.calibrator import Calibrator
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.convert import edge_index_of, is_pyg_data, pyg_edges
from calkit.registry import default_registry


class CalibratedModel(nn.Module):
    """Takes the arguments of `model`, runs it in eval mode, and returns calibrated log-probabilities.

    Those serve as logits too. A model with one output, or with several labels, gets log-odds in its own
    shape. With `probs`, the model returns probabilities and so does this.
    """

    def __init__(self, model: nn.Module, calibrator: Calibrator, *, probs: bool = False) -> None:
        super().__init__()
        self.model, self.calibrator, self.probs = model, calibrator, probs
        self.training = False

    def forward(self, *args: Any, train: Any = None, known: Any = None, **kwargs: Any) -> Tensor:
        """`train` and `known` go to the calibrator, which asks for them on a graph that is new to it."""
        output = _evaluated(self.model, args, kwargs)
        graph = _graph_among([*args, *kwargs.values()], len(output))
        scores = {"probs" if self.probs else "logits": output}
        logits = self.calibrator.predict(graph, train=train, known=known, **scores).logits.to(output.device)
        if not self.calibrator.multilabel and logits.numel() == output.numel():
            return logits.softmax(1) if self.probs else logits.log_softmax(1)
        log_odds = logits if self.calibrator.multilabel else logits[:, 1] - logits[:, 0]
        return (log_odds.sigmoid() if self.probs else log_odds).reshape(output.shape)


def calibrate_model(
    model: nn.Module,
    data: Any,
    calibrator: str | Calibrator = "evidence",
    *,
    calibration: Any = None,
    train: Any = None,
    inputs: Sequence[Any] | None = None,
    probs: bool = False,
    multilabel: bool = False,
) -> CalibratedModel:
    """Fit a calibrator to a trained PyG model, whose mode and weights stay as they are.

    Args:
        model: The trained model.
        data: Its `Data`, with the labels in `y`; for graph classification, a `Batch` of held-out graphs.
        calibrator: A spec such as "ts" or "gets:k=2", or a calibrator to fit.
        calibration: The nodes to fit on, as a mask or indices; `data.val_mask` by default.
        train: The nodes that the model was trained on; `data.train_mask` by default.
        inputs: The model's arguments. By default they are taken from `data` by their names.
        probs: Whether the model returns probabilities, not logits or log-probabilities.
        multilabel: Whether its outputs are independent yes-or-no labels.
    """
    if not isinstance(model, nn.Module) or not is_pyg_data(data) or data.y is None:
        raise InputError("calibrate_model takes a torch.nn.Module, and a PyG Data with the labels in y.")
    calibration = getattr(data, "val_mask", None) if calibration is None else calibration
    if calibration is None:
        raise InputError("data has no val_mask. Pass calibration=, a mask or the indices of held-out nodes.")
    train = getattr(data, "train_mask", None) if train is None else train
    calibrator = default_registry().calibrator(calibrator) if isinstance(calibrator, str) else calibrator
    args, kwargs = arguments_from(data, model) if inputs is None else (inputs, {})
    output = _evaluated(model, args, kwargs)
    graph = _graph_among([*args, *kwargs.values()], len(output))
    scores = {"probs" if probs else "logits": output}
    calibrator.fit(
        graph, labels=data.y, calibration=calibration, train=train, multilabel=multilabel, **scores
    )
    return CalibratedModel(model, calibrator, probs=probs)


def arguments_from(data: Any, model: nn.Module) -> tuple[Sequence[Any], dict[str, Any]]:
    """The attributes of `data` that `forward` names; failing that `data` itself, or x and the edges."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    edges = pyg_edges(data)
    # Labels are never handed over: a model that reads them would be calibrated on its own answers.
    offered = {**data.to_dict(), "edge_index": edges, "y": None}
    given = {p.name: offered[p.name] for p in named if offered.get(p.name) is not None}
    if required and given.keys() >= set(required):
        return (), given
    if len(required) > 2:
        raise InputError(f"The model takes {', '.join(required)}. Pass those as inputs=(...).")
    return (data,) if len(required) == 1 else (data.x, edges), {}


def _evaluated(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            output = model.eval()(*args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(output, Tensor) or output.ndim not in (1, 2):
        came = (
            f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        )
        raise InputError(
            f"The model must return one tensor with a row per node or graph, but returned {came}."
        )
    return output


def _graph_among(arguments: Sequence[Any], rows: int) -> Graph | None:
    """The graph that a model was given; None if it got no edges or, as in pooling, its rows are not nodes."""
    if (data := next(filter(is_pyg_data, arguments), None)) is not None:
        return _graph_among([data.x, pyg_edges(data)], rows) if data.num_nodes == rows else None
    edges = next((value for value in reversed(arguments) if _is_edges(value, rows)), None)
    if edges is None:
        return None
    edge_index = edge_index_of(edges)
    if edge_index.numel() and edge_index.max() >= rows:
        return None
    tables = (value for value in arguments if isinstance(value, Tensor) and value is not edges)
    return Graph(edge_index, rows, next((x for x in tables if x.ndim == 2 and len(x) == rows), None))


def _is_edges(value: Any, rows: int) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "to_torch_sparse_coo_tensor")
    if value.layout != torch.strided:
        return value.shape == (rows, rows)
    return value.ndim == 2 and len(value) == 2 and not value.is_floating_point()
