"""The checks for decision rules."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calkit.calibration.loading import load_calibrator
from calkit.graph import Graph
from calkit.rules.rule import Rule
from calkit.testing import samples
from calkit.testing.probes import require
from calkit.testing.rules import Rules, Subject
from calkit.testing.samples import CLASSES, FEATURES, NODES, TEST, Sample, ordinary

RULES = Rules()
_TRIALS, _TRIAL_NODES, _TRIAL_LABELS = 30, 3000, 800
_SURE = 3  # standard errors, before a promise is called broken


def _made(subject: Subject, **offered: Any) -> Rule:
    """With a quick calibrator, since those have checks of their own."""
    options = subject.options or getattr(subject.entry.factory, "example_options", {})
    offered = {"calibrator": "ts"} | offered
    return subject.registry.create("rule", subject.entry.name, offered=offered, given=options)


def _groups(rule: Rule, nodes: int) -> Tensor | None:
    return torch.arange(nodes) % 2 if rule.needs_groups else None


def _fitted(subject: Subject, sample: Sample, **changes: Any) -> Rule:
    rule = _made(subject)
    arguments: dict[str, Any] = sample.nodes | {"groups": _groups(rule, NODES)} | changes
    return rule.fit(sample.graph, sample.logits, sample.labels, **arguments)


def _chosen(rule: Rule, sample: Sample, **more: Any) -> Tensor:
    context, groups = sample.context(), _groups(rule, NODES)
    return rule.decide(
        sample.graph, sample.logits, train=context.train, known=context.known, groups=groups, **more
    )


def _decided(subject: Subject, sample: Sample) -> Tensor:
    return _chosen(_fitted(subject, sample), sample)


def _require_numbers_on(subject: Subject, sample: Sample) -> None:
    _chosen(rule := _fitted(subject, sample), sample)
    for name, values in rule.certificate.thresholds.items():
        require(not values.isnan().any(), f"Its threshold {name} is NaN.")


@RULES.add("runs")
def _runs(subject: Subject) -> None:
    _fitted(subject, ordinary())


@RULES.add("shapes", 'choose returns a bool tensor: [N, K] if `form` is "sets", and otherwise [N].')
def _shapes(subject: Subject) -> None:
    _decided(subject, ordinary())


samples.add_rules_for_odd_inputs(RULES, _require_numbers_on)


@RULES.add("inputs untouched")
def _inputs_untouched(subject: Subject) -> None:
    rule = _fitted(subject, sample := ordinary())
    decision = rule.apply(sample.graph, sample.logits, known=sample.context().known)
    samples.require_untouched(sample)
    fresh = rule.calibrator.predict_proba(sample.graph, sample.logits)
    require(decision.probs.equal(fresh), "It changed the calibrated probabilities.")


@RULES.add("repeatable", "Take random numbers from candidates.draws.")
def _repeatable(subject: Subject) -> None:
    require(
        _decided(subject, ordinary()).equal(_decided(subject, ordinary())), "Two fits decide differently."
    )


@RULES.add("too few labels", "Return Certificate(..., certified=False) if the sample is too small or empty.")
def _too_few_labels(subject: Subject) -> None:
    rule = _fitted(subject, sample := ordinary(), calibration=[TEST.start - 1])
    require(not rule.certificate.certified, "It certifies its promise without a single held-out node.")
    _chosen(rule, sample)


def _trial(seed: int) -> Sample:
    """The logits are far too sure of a fifth of the nodes, in a way that no calibrator can see."""
    generator = torch.Generator().manual_seed(seed)
    logits = 5 * torch.randn(_TRIAL_NODES, CLASSES, generator=generator)
    scale = torch.where(torch.rand(_TRIAL_NODES, 1, generator=generator) < 0.2, 0.5, 2)
    labels = (scale * logits).softmax(1).multinomial(1, generator=generator)[:, 0]
    edges = torch.randint(_TRIAL_NODES, (2, 2 * _TRIAL_NODES), generator=generator)
    features = torch.randn(_TRIAL_NODES, FEATURES, generator=generator)
    return Sample(Graph(edges, _TRIAL_NODES, features), logits, labels)


@RULES.add("keeps its promise", "Set the thresholds from the sample's labels, with room for its small size.")
def _keeps_its_promise(subject: Subject) -> None:
    sample, results = _trial(0), []
    for _ in range(_TRIALS):
        order, rule = torch.randperm(_TRIAL_NODES), _made(subject)
        labelled, groups = order[:_TRIAL_LABELS], _groups(rule, _TRIAL_NODES)
        rule.fit(sample.graph, sample.logits, sample.labels, calibration=labelled, groups=groups)
        results.append(
            rule.apply(sample.graph, sample.logits).evaluate(sample.labels, nodes=order[_TRIAL_LABELS:])
        )
    promise = dict(rule.promise)
    confidence = promise.pop("confidence", None)
    for name, bound in promise.items():
        # A score is missing where nothing was chosen, which breaks no promise.
        values = torch.tensor([scores.get(name, bound) for scores in results], dtype=torch.float64)
        excess = values - bound if name == "error" else bound - values
        if confidence is None:
            is_kept = bool(excess.mean() <= _SURE * excess.std() / math.sqrt(_TRIALS))
            require(is_kept, f"It promises {bound:g} as its {name}, but the mean is {values.mean():.3g}.")
        else:
            broken, chance = int((excess > 0).sum()), _TRIALS * (1 - confidence)
            is_kept = broken <= chance + _SURE * math.sqrt(chance * confidence) + 1
            require(
                is_kept, f"It promises {bound:g} as its {name}, but missed that in {broken} of {_TRIALS}."
            )


@RULES.add("save and load", "Keep all that choose needs in the certificate's thresholds, not on self.")
def _save_and_load(subject: Subject) -> None:
    rule = _fitted(subject, sample := ordinary())
    with tempfile.TemporaryDirectory() as folder:
        rule.save(path := Path(folder, "rule.safetensors"))
        loaded = load_calibrator(path, subject.registry)
    require(_chosen(rule, sample).equal(_chosen(loaded, sample)), "The loaded copy decides differently.")
