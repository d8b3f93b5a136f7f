"""The base class of rules: what an author defines, then what a user calls."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import msgspec
import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples
from calkit.calibration.file_format import SavedRule, write_file
from calkit.calibration.prediction import Prediction
from calkit.errors import CalibrationWarning, InputError, PluginError
from calkit.graph import Graph
from calkit.registry import Registry, default_registry
from calkit.registry.configurable import Configurable
from calkit.registry.options import Seed
from calkit.rules.candidates import Candidates, Certificate, Sample
from calkit.rules.decision import Decision
from calkit.rules.holding_out import HeldOut, split
from calkit.rules.request import Request, with_held_out
from calkit.rules.scoring import Form
from calkit.rules.state import RuleState
from calkit.task import Task
from calkit.utils import frames
from calkit.utils.torch_state import plain_torch

if TYPE_CHECKING:
    from calkit.serving.rule_scorer import RuleScorer

Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class _CalibratorOption:
    """It is set as a SPEC or a calibrator, and read as the calibrator."""

    def __get__(self, rule: "Rule | None", owner: type) -> Any:
        return "evidence" if rule is None else rule._calibrator

    def __set__(self, rule: "Rule", chosen: str | Calibrator) -> None:
        vars(rule).pop("_calibrator", None)
        rule._spec, rule.state = chosen if isinstance(chosen, str) else chosen.name, None
        if not isinstance(chosen, str):
            vars(rule)["_calibrator"] = chosen


class Rule(Configurable):
    """Make one with `calkit.rule(name)`. A plugin subclasses this, and adds `certify` and `choose`."""

    if TYPE_CHECKING:
        calibrator: Calibrator
    else:
        calibrator: str = _CalibratorOption()
    hold_out: Share = 0.5
    seed: Seed = 0

    plugin_kind: ClassVar[str] = "rule"
    form: ClassVar[Form] = "sets"
    example_options: ClassVar[Mapping[str, Any]] = {}  # for `calkit check`, if it cannot do without any

    def __post_init__(self) -> None:
        self.state: RuleState | None = None
        self._spec: str

    # What an author defines or uses

    def certify(self, candidates: Candidates, sample: Sample) -> Certificate:
        """Sets the thresholds from the held-out nodes, of which there may be none."""
        raise NotImplementedError(f"{self.name} must define certify(candidates, sample).")

    def choose(self, candidates: Candidates, thresholds: dict[str, Tensor]) -> Tensor:
        """Bool: [N, K] if its `form` is "sets", and otherwise [N]."""
        raise NotImplementedError(f"{self.name} must define choose(candidates, thresholds).")

    def flagged_class(self, candidates: Candidates) -> int | None:
        """The column that the flags are for, if its `form` is "flags"."""
        return None

    @property
    def promise(self) -> dict[str, float]:
        """The least "coverage", "precision" or "recall", or the largest "error".

        With a "confidence", that is how often the bound holds. Without one, it holds on average.
        """
        return {}

    @property
    def needs_groups(self) -> bool:
        return False

    @property
    def hops(self) -> int | None:
        """How many edges away `choose` reads. With None, it can decide on new nodes if it reads no graph."""
        return None

    @property
    def per_class(self) -> bool:
        """Whether its promise is made class by class, and so holds for any class shares."""
        return False

    @cached_property
    def registry(self) -> Registry:
        """The one that made this rule."""
        return default_registry()

    def bind(self, name: str, registry: Any, factory_arguments: dict[str, Any] | None) -> None:
        registry.prepare("calibrator", self._spec)
        super().bind(name, registry, factory_arguments)

    @cached_property
    def _calibrator(self) -> Calibrator:
        return self.registry.calibrator(self._spec)

    # What a user calls

    def fit(
        self,
        graph: Graph | None,
        logits: Any = None,
        labels: Any = None,
        *,
        calibration: Any,
        train: Any = None,
        held_out: Any = None,
        probs: Any = None,
        weights: Any = None,
        groups: Any = None,
        multilabel: bool = False,
        pairs: Any = None,
    ) -> Self:
        """Fits the calibrator as its own `fit` does, and sets the thresholds on nodes that it never sees.

        Those are `held_out`, or else a random part of `calibration`. `groups` has a name for each node.
        """
        task, given = Task.of(multilabel), logits if probs is None else probs
        if held_out is not None:
            calibration, held_out = with_held_out(task, logits, probs, calibration, train, held_out)
        examples = Examples.of(task, graph, logits, probs, labels, calibration, train, weights, pairs)
        return self.fit_examples(examples, held_out, *frames.aligned(given, groups=groups))

    def fit_examples(self, examples: Examples, held_out: Tensor | None, groups: Any) -> Self:
        """`fit`, for checked arguments. Any `held_out` nodes are among their calibration nodes."""
        self.require_groups(groups is not None)
        with plain_torch(examples.logits.device):
            rest, held = split(examples, held_out, self.hold_out, self.per_class, self.seed)
        if not len(rest.calibration):
            raise InputError("Every calibration node is held out, so none is left for the calibrator.")
        # A fit that fails must not leave a new calibrator with the old thresholds.
        self.state, self.calibrator.state = None, self.calibrator.fit_state(rest, rest.problems())
        return self.fit_thresholds(examples, rest, held, groups)

    def fit_thresholds(self, examples: Examples, rest: Examples, held: HeldOut, groups: Any) -> Self:
        """The second half of a fit, once the calibrator has been fitted on the `rest` of the examples."""
        graph, labels = examples.graph, examples.labels[held.rows]
        with plain_torch(examples.logits.device):
            request = Request(
                examples.task, graph, examples.logits, rest.train, rest.labels, pairs=examples.pairs
            )
            candidates = request.with_groups(self, groups, []).candidates(self.calibrator)
            self.state = RuleState.of(self._certified(candidates, held, labels), candidates, held, labels)
        return self

    def require_groups(self, given: bool) -> None:
        if self.needs_groups and not given:
            raise InputError(f"{self.name} makes its promise by group. Pass groups= (--groups).")
        if given and not self.needs_groups:
            raise InputError(f"With these options {self.name} does not use groups. Sets take by=group.")

    def _certified(self, candidates: Candidates, held: HeldOut, labels: Tensor) -> Certificate:
        size = len(candidates.probs), candidates.graph is not None
        sample = Sample(held.rows, labels, held.reference(*size), held.unlabelled(*size))
        certificate = self.certify(candidates, sample)
        if not isinstance(certificate, Certificate):
            raise PluginError(f"{self.name}.certify must return a Certificate, not {certificate!r}.")
        if not certificate.certified:
            warnings.warn(certificate.summary, CalibrationWarning, stacklevel=4)
        return certificate

    def apply(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        held_out: Any = None,
        groups: Any = None,
        prior: Any = None,
        pairs: Any = None,
    ) -> Decision:
        """The decisions, with the predictions that they rest on and the certificate that covers them.

        The held-out nodes' labels in `known` never reach the calibrator. They set the thresholds again if
        the graph or the predictions have changed. `held_out` names those nodes, or fresh ones, here.
        """
        self.require_prior_allowed(prior)
        request = Request.of(self, graph, logits, probs, train, known, pairs).with_groups_here(self, groups)
        decision, request = self.decision_on(request, held_out, lambda given: given.predict(self.calibrator))
        if prior is None:
            return decision
        prediction = request.predict(self.calibrator, prior)
        return replace(decision, prediction=prediction, probs=prediction.probs)

    def prepare(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        held_out: Any = None,
        groups: Any = None,
        prior: Any = None,
    ) -> "RuleScorer":
        """One pass, as in `apply`. The scorer then decides for the graph's nodes, and for new ones."""
        from calkit.serving.preparing import require_nodes, rule_scorer_of

        require_nodes(self.calibrator)
        request = Request.of(self, graph, logits, probs, train, known, None).with_groups_here(self, groups)
        return rule_scorer_of(self, request, held_out, prior)

    def decision_on(
        self, request: Request, held_out: Any, predict: Callable[[Request], Prediction]
    ) -> tuple[Decision, Request]:
        """Also returns the request as `predict` got it: without the held-out nodes' labels."""
        state = self.fitted
        with plain_torch(request.logits.device):
            held, labels = request.held_out(self, held_out)
            request = request.without(held)
            candidates = request.candidates(self.calibrator, predict(request))
            if held_out is None and state.still_holds(candidates):
                certificate = state.certificate_on(request.logits.device)
            else:
                certificate = self._certified(candidates, *request.require_labels(self, held, labels))
            return self._decided(candidates, certificate, request.given), request

    def require_prior_allowed(self, prior: Any) -> None:
        if prior is not None and not self.per_class:
            raise InputError(
                f"{self.name} takes no prior: its guarantee is for the class shares of the held-out nodes. "
                "Fit it with weights= (--weights) that give those shares, or ask for what holds under "
                "any: a recall, or coverage by class."
            )

    def chosen_among(self, candidates: Candidates, certificate: Certificate) -> Tensor:
        chosen = self.choose(candidates, certificate.thresholds)
        shape = candidates.probs.shape[: 2 if self.form == "sets" else 1]
        if not (isinstance(chosen, Tensor) and chosen.dtype == torch.bool and chosen.shape == shape):
            raise PluginError(f"{self.name}.choose must return a bool tensor of the shape {list(shape)}.")
        return chosen

    def _decided(self, candidates: Candidates, certificate: Certificate, given: Any) -> Decision:
        return Decision(
            form=self.form,
            chosen=self.chosen_among(candidates, certificate),
            probs=candidates.probs,
            task=candidates.prediction.task,
            graph=candidates.graph,
            positive=self.flagged_class(candidates),
            given=given if frames.is_pandas(given) else None,
            prediction=candidates.prediction,
            certificate=certificate,
            class_names=candidates.class_names,
            promise=self.promise,
        )

    def decide(self, graph: Graph | None, logits: Any = None, **arguments: Any) -> Tensor:
        """Bool [N, K] for sets, and otherwise [N]: `apply(...).chosen`."""
        return self.apply(graph, logits, **arguments).chosen

    def predict(
        self,
        graph: Graph | None,
        logits: Any = None,
        *,
        probs: Any = None,
        train: Any = None,
        known: Any = None,
        prior: Any = None,
        pairs: Any = None,
    ) -> Prediction:
        """The calibrator's `predict`, with the held-out nodes' labels hidden as in `apply`."""
        request = Request.of(self, graph, logits, probs, train, known, pairs)
        return request.without(request.held_out(self, None)[0]).predict(self.calibrator, prior)

    def save(self, path: str | os.PathLike[str], *, embed_labels: bool = False) -> None:
        """Writes one file with the calibrator in it. It holds no labels unless `embed_labels`."""
        write_file(path, *self.stored(embed_labels))

    def stored(self, embed_labels: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields of its file's manifest, and the file's tensors."""
        own, own_tensors = self.fitted.stored(embed_labels)
        fields, tensors = self.calibrator.fitted.stored(self.calibrator, self.metadata, embed_labels)
        saved = SavedRule(name=self.name, options=self.options, arguments=self.factory_arguments, **own)
        return fields | {"rule": saved}, tensors | own_tensors

    def restore(self, calibrator: Calibrator, saved: SavedRule, tensors: dict[str, Tensor]) -> Self:
        vars(self).update(_calibrator=calibrator, state=RuleState.restored(saved, tensors))
        return self

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"calibrator": self._spec}

    @property
    def metadata(self) -> dict[str, Any]:
        """The calibrator's. Its "class_names", if any, are those by which the rule knows the classes."""
        return self.calibrator.metadata

    @property
    def fitted(self) -> RuleState:
        if self.state is None:
            raise InputError(f"{self.name} is not fitted yet: call fit first.")
        return self.state

    @property
    def certificate(self) -> Certificate:
        """What the fit could promise."""
        return self.fitted.certificate

    @property
    def held_out(self) -> Tensor:
        """The nodes that set the thresholds."""
        return self.fitted.held.rows
