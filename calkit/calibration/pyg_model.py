"""A PyG model and its calibrator as one module."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.file_format import encoded
from calkit.calibration.loading import load_calibrator
from calkit.calibration.mini_batches import (
    WholeGraph,
    features_among,
    ids_of_batch,
    refusal,
    store_among,
)
from calkit.calibration.model_calls import Call, arguments_from, evaluated, needs_several, scores_in, takes
from calkit.errors import InputError
from calkit.graph import Graph
from calkit.graph.convert import is_hetero_data, is_pyg_data, labelled_nodes
from calkit.registry import default_registry
from calkit.task import Task
from calkit.utils import checks


class CalibratedModel(nn.Module):
    """Takes the arguments of `model`, runs it in eval mode, and returns calibrated log-probabilities.

    Those serve as logits too. A model with one output, or with several labels, gets log-odds in its own
    shape. With `probs`, the model returns probabilities and so does this. `graph` is for a model whose
    arguments do not hold its edges or their weights. A `calkit.Rule` may stand for the calibrator, and adds
    `decide`. A model of a typed graph that returns a dict still does, with `node_type`'s entry calibrated.
    On a mini-batch with `n_id`, it gives the whole graph's answers.
    """

    rule: Any = None
    _whole: WholeGraph | None = None

    def __init__(
        self,
        model: nn.Module,
        calibrator: Any,
        *,
        probs: bool = False,
        graph: Graph | None = None,
        node_type: str | None = None,
    ) -> None:
        super().__init__()
        self.model, self.probs, self.graph, self.node_type = model, probs, graph, node_type
        self._use(calibrator)
        self.training = False
        self.register_load_state_dict_pre_hook(_allow_no_calibrator)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle does not take the whole graph's data along."""
        return {name: value for name, value in super().__getstate__().items() if name != "_whole"}

    def _use(self, method: Any) -> None:
        self.rule = method if _is_rule(method) else None
        self.calibrator: Calibrator = method.calibrator if self.rule else method

    def get_extra_state(self) -> Tensor:
        """The calibrator's or rule's file, with the known labels that it needs to give the same output."""
        model = self.calibrator
        if model.state is None:
            return torch.empty(0, dtype=torch.uint8)
        parts = self.rule.stored(True) if self.rule else model.state.stored(model, model.metadata, True)
        return torch.frombuffer(bytearray(encoded(*parts)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if len(state):
            # safetensors reads a file's metadata only from a path.
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "checkpoint")).write_bytes(state.cpu().numpy().tobytes())
                self._use(load_calibrator(path, self.calibrator.registry))

    def _run(self, args: Any, kwargs: dict[str, Any]) -> tuple[Call, Tensor, Any]:
        """The call, its scores, and the model's whole output."""
        whole = evaluated(self.model, args, kwargs)
        output = Task.of(self.calibrator.multilabel).merged(scores_in(whole, self.node_type), self._role)
        call = Call(self.model, args, kwargs, self.calibrator.fitted.edge_weights, self.node_type)
        return call, output, whole

    def _inputs(self, call: Call, output: Tensor) -> dict[str, Any]:
        """The graph among the model's arguments, its scores and any pairs, as keywords of `predict`."""
        inputs, nodes = {self._role: output}, len(output)
        if self.calibrator.shapes.pairs:
            inputs["pairs"], nodes = call.take_pairs(len(output), self.graph)
        return inputs | {"graph": call.graph(nodes, self.graph)}

    @property
    def _role(self) -> str:
        return "probs" if self.probs else "logits"

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's arguments for a whole graph, and the keywords of `prepare`; returns the scorer.

        Mini-batches are then looked up in that graph. `calibrate_model` sees to this for its own.
        """
        options = {name: kwargs.pop(name) for name in self._keywords if name in kwargs}
        return self._prepared(*self._unpacked(args, kwargs), options)

    @property
    def _keywords(self) -> tuple[str, ...]:
        return ("train", "known", "prior", *(("held_out", "groups") if self.rule else ()))

    def _prepared(self, args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
        call, output, _ = self._run(args, kwargs)
        graph = call.graph(len(output), self.graph)
        scorer = (self.rule or self.calibrator).prepare(graph, **{self._role: output}, **options)
        self._whole = WholeGraph(args, kwargs, len(output), options)
        self._whole.note(scorer, self.model, self.calibrator.state)
        return scorer

    def _unpacked(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A `Data` alone stands for the arguments of a model that needs several."""
        is_data = len(args) == 1 and not kwargs and store_among(args, self.node_type) is not None
        return (
            arguments_from(args[0], self.model) if is_data and needs_several(self.model) else (args, kwargs)
        )

    def _called(self, args: Any, kwargs: dict[str, Any]) -> tuple[Call, Tensor, Any, Any]:
        """`_run`, and the batch's ids in the whole graph if it has any."""
        store = store_among([*args, *kwargs.values()], self.node_type)
        ids = None if takes(self.model, "n_id") else kwargs.pop("n_id", None)
        call, output, whole = self._run(*self._unpacked(args, kwargs))
        if ids is None:
            ids = ids_of_batch(call.named.get("n_id"), store, len(output))
        return call, output, whole, None if self.calibrator.shapes.pairs else ids

    def _scorer_for(self, call: Call, rows: int, ids: Any, own: dict[str, Any]) -> Any:
        """None if the call stands alone: it has no ids, or brings its own labels, or no graph is read."""
        if ids is None or any(value is not None for name, value in own.items() if name != "prior"):
            return None
        ids, whole = checks.as_integers(ids, "n_id"), self._whole
        if ids.shape != (rows,):
            raise InputError(f"n_id has the shape {list(ids.shape)}, but the model returned {rows} rows.")
        features = features_among(call.arguments, self.node_type, rows)
        reason = whole.mismatch(ids, features, self.node_type) if whole else "no whole graph is at hand"
        if whole is None or reason:
            if self.rule is None and "graph" not in self.calibrator.fitted.reads:
                return None
            raise refusal(reason or "")
        is_current = whole.is_current(self.model, self.calibrator.state)
        scorer = whole.scorer if is_current else self._prepared(whole.args, whole.kwargs, whole.options)
        return scorer if own["prior"] is None else scorer.under_prior(own["prior"])

    def decide(self, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the arguments of the model, the keywords of its rule's `decide`, and `n_id`."""
        if self.rule is None:
            raise InputError('This model has no rule. Make it with calibrate_model(..., rule="sets").')
        own = {name: kwargs.pop(name, None) for name in self._keywords}
        call, output, _, ids = self._called(args, kwargs)
        if (scorer := self._scorer_for(call, len(output), ids, own)) is not None:
            return scorer.decide(ids).to(output.device)
        return self.rule.decide(**self._inputs(call, output), **own)

    def forward(
        self, *args: Any, train: Any = None, known: Any = None, prior: Any = None, **kwargs: Any
    ) -> Any:
        """`train`, `known` and `prior` go to the calibrator, as in its `predict`.

        A mini-batch's `n_id` is taken from a `Data` among the arguments, or from that keyword.
        """
        call, output, whole, ids = self._called(args, kwargs)
        own = {"train": train, "known": known, "prior": prior}
        if (scorer := self._scorer_for(call, len(output), ids, own)) is not None:
            result = scorer.predict(ids)
        else:
            result = (self.rule or self.calibrator).predict(**self._inputs(call, output), **own)
        calibrated = self._in_form_of(output, result.logits.to(output.device))
        return {**whole, self.node_type: calibrated} if isinstance(whole, Mapping) else calibrated

    def _in_form_of(self, output: Tensor, logits: Tensor) -> Tensor:
        if not self.calibrator.multilabel and logits.numel() == output.numel():
            return logits.softmax(1) if self.probs else logits.log_softmax(1)
        log_odds = logits if self.calibrator.multilabel else logits[:, 1] - logits[:, 0]
        return (log_odds.sigmoid() if self.probs else log_odds).reshape(output.shape)


def _is_rule(method: Any) -> bool:
    return getattr(method, "plugin_kind", None) == "rule"


def _allow_no_calibrator(module: CalibratedModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Checkpoints from calkit 0.1.0 hold only the model's weights."""
    state.setdefault(f"{prefix}_extra_state", torch.empty(0, dtype=torch.uint8))


def calibrate_model(
    model: nn.Module,
    data: Any,
    calibrator: str | Calibrator | None = None,
    *,
    node_type: str | None = None,
    rule: Any = None,
    calibration: Any = None,
    train: Any = None,
    held_out: Any = None,
    groups: Any = None,
    inputs: Sequence[Any] | None = None,
    weights: Any = None,
    edge_weights: bool = True,
    probs: bool = False,
    multilabel: bool = False,
) -> CalibratedModel:
    """Fit a calibrator to a trained PyG model, whose mode and weights stay as they are.

    Args:
        model: The trained model.
        data: Its `Data`, with the labels in `y`; for graph classification, a `Batch` of held-out graphs.
            For links, the held-out pairs are its `edge_label_index` and their labels its `edge_label`.
        calibrator: A spec such as "ts" or "gets:k=2", or a calibrator to fit; "evidence" by default.
        node_type: For a `HeteroData`, the type whose labels and masks are meant; by default the one with `y`.
        rule: A spec such as "sets:coverage=0.9", or a rule to fit. The result then has `decide`.
        calibration: The nodes to fit on, as a mask or indices; `data.val_mask` by default.
        train: The nodes that the model was trained on; `data.train_mask` by default.
        held_out: The nodes that set the rule's threshold; a part of `calibration` by default.
        groups: A name for each node, if the rule makes its promise by group.
        inputs: The model's arguments. By default they are taken from `data` by their names.
        weights: How often each calibration node counts; once by default.
        edge_weights: Whether the calibrator reads the edges' weights, if there are any.
        probs: Whether the model returns probabilities, not logits or log-probabilities.
        multilabel: Whether its outputs are independent yes-or-no labels.
    """
    on_pairs = _scores_pairs(model, data, inputs)
    node_type, store = _labelled(model, data, node_type, on_pairs)
    calibration = getattr(store, "val_mask", None) if calibration is None else calibration
    if calibration is None:
        raise InputError("data has no val_mask. Pass calibration=, a mask or the indices of held-out nodes.")
    train = getattr(store, "train_mask", None) if train is None else train
    method = _method(calibrator, rule)
    for_rule = {
        name: value for name, value in [("held_out", held_out), ("groups", groups)] if value is not None
    }
    if for_rule and not _is_rule(method):
        raise InputError(f"{min(for_rule)}= is for a rule. Pass rule= too.")
    args, kwargs = arguments_from(data, model) if inputs is None else (inputs, {})
    try:
        output = scores_in(evaluated(model, args, kwargs), node_type)
    except (TypeError, AttributeError, RuntimeError, IndexError, ValueError) as error:
        if inputs is not None or isinstance(error, InputError | torch.OutOfMemoryError):
            raise
        given = ", ".join(kwargs) or ("data" if len(args) == 1 else "data.x, data.edge_index")
        raise InputError(
            f"The model failed on ({given}): {type(error).__name__}: {error}\n"
            "If it takes other arguments, pass them as inputs=(...)."
        ) from error
    role = "probs" if probs else "logits"
    output = Task.of(multilabel).merged(output, role)
    call, rows = Call(model, args, kwargs, edge_weights, node_type), len(output)
    scores = {role: output}
    if on_pairs:
        scores["pairs"], rows = call.take_pairs(rows)[0], data.num_nodes
    edges = call.unseen_edges(data, rows)
    nodes = {"calibration": calibration, "train": train, "weights": weights} | for_rule
    method.fit(call.graph(rows, edges), labels=store.y, multilabel=multilabel, **nodes, **scores)
    calibrated = CalibratedModel(model, method, probs=probs, graph=edges, node_type=node_type)
    calibrated.calibrator.fitted.edge_weights &= edge_weights
    calibrated._whole = WholeGraph(args, kwargs, rows, {})
    return calibrated


def _method(calibrator: Any, rule: Any) -> Any:
    """The rule if there is one, with the calibrator in it."""
    registry = default_registry()
    calibrator = registry.calibrator(calibrator) if isinstance(calibrator, str) else calibrator
    if rule is None:
        return calibrator or registry.calibrator("evidence")
    rule = rule if _is_rule(rule) else registry.create("rule", rule)
    if calibrator is not None:
        rule.calibrator = calibrator
    return rule


def _scores_pairs(model: Any, data: Any, inputs: Sequence[Any] | None) -> bool:
    """A graph that was split for links may keep its nodes' labels. Then the model tells which are meant."""
    pairs = getattr(data, "edge_label_index", None) if is_pyg_data(data) else None
    if pairs is None or data.y is None or not isinstance(model, nn.Module):
        return pairs is not None
    args, kwargs = arguments_from(data, model) if inputs is None else (inputs, {})
    if any(map(is_pyg_data, args)):
        return len(scores_in(evaluated(model, args, kwargs), None)) == pairs.shape[1] != data.num_nodes
    return any(value is pairs for value in (*args, *kwargs.values()))


def _labelled(model: Any, data: Any, node_type: str | None, on_pairs: bool) -> tuple[str | None, Any]:
    """The type of the labelled nodes, and the part of `data` that has their labels and masks."""
    by_hand = "compute the logits yourself, and pass them to calkit.calibrator(...).fit with a calkit.Graph."
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}. Or else {by_hand}")
    if not (is_pyg_data(data) or is_hetero_data(data)):
        raise InputError(
            f"data must be a PyG Data or HeteroData, not a {type(data).__name__}. Convert it, or {by_hand}"
        )
    if on_pairs:
        if getattr(data, "edge_label", None) is None:
            raise InputError("data has no labels for its edge_label_index. Put them in data.edge_label.")
        # All the pairs of a validation split are held out.
        return None, SimpleNamespace(y=data.edge_label, val_mask=torch.arange(len(data.edge_label)))
    if is_hetero_data(data) and "edge_label_index" in data.keys() and "y" not in data.keys():  # noqa: SIM118
        raise InputError(f"For the links of a HeteroData, {by_hand} It takes pairs=.")
    node_type, store = labelled_nodes(data, node_type)
    place = "data" if node_type is None else f"data[{node_type!r}]"
    if getattr(store, "y", None) is None:
        raise InputError(f"data has no labels. Put them in {place}.y, with -1 where they are unknown.")
    return node_type, store
