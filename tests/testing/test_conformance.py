"""Every built-in keeps the rules, and every rule catches a plugin that is broken for the purpose."""

import itertools
import random

import pytest
import torch
from example_plugins import EXAMPLES

import calkit
from calkit.nn import centred_logits
from calkit.testing import ConformanceError
from calkit.testing.checking import RULES

ON_PYG = [
    ("expert", "sage"),
    ("classifier", "deep_sage"),
    ("classifier", "pooled_gcn"),
    ("dataset", "karate"),
]


def check(kind, *arguments, **options):
    getattr(calkit.testing, f"check_{kind}")(*arguments, **options)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(entry.kind, entry.name, marks=[pytest.mark.slow] * (entry.kind == "calibrator"))
        for entry in calkit.Registry(EXAMPLES).entries()
        if (entry.kind, entry.name) not in ON_PYG and entry.kind != "dataset"
    ]
    + [pytest.param(*entry, marks=pytest.mark.pyg) for entry in ON_PYG]
    + [("dataset", "generated")],
)
@pytest.mark.slow
def test_built_ins_and_examples_conform(kind, name):
    check(kind, name, plugins=EXAMPLES)


def zero(tensor):
    return 0 * tensor.sum()


def remembered(module, name, make):
    if not hasattr(module, name):
        setattr(module, name, make())
    return getattr(module, name)


def degree(batch):
    return batch.take(batch.graph.in_degree)[:, None]


# Each fault takes the module, the batch and a sound [rows, columns] result.
FAULTS = {
    "runs": [lambda self, batch, out: out.no_such_method()],
    "shapes": [lambda self, batch, out: out[:-1], lambda self, batch, out: out[None]],
    "same on any rows": [lambda self, batch, out: out + out.mean(0)],
    "finite": [
        lambda self, batch, out: out / batch.logits.std(1, keepdim=True),
        lambda self, batch, out: out + batch.logits.softmax(1).log()[:, :1],
    ],
    "isolated nodes": [lambda self, batch, out: out / degree(batch)],
    "sparse features": [lambda self, batch, out: out + batch.take(batch.graph.features)[:, :1]],
    "gradients": [
        lambda self, batch, out: out.detach() + zero(self.bias),
        lambda self, batch, out: out.round(),
    ],
    "no late parameters": [
        lambda self, batch, out: out * remembered(self, "late", lambda: torch.nn.Parameter(torch.ones(())))
    ],
    "inputs untouched": [lambda self, batch, out: out + zero(batch.graph.in_degree.clamp_(max=3))],
    "repeatable": [
        lambda self, batch, out: torch.nn.functional.dropout(out),
        lambda self, batch, out: out + self.training * random.random(),
    ],
    "no label leak": [lambda self, batch, out: out * (2 + batch.take(batch.context.known)[:, None])],
    "replayable": [lambda self, batch, out: out * next(remembered(self, "epoch", itertools.count))],
    "save and load": [
        lambda self, batch, out: out * self.loose[0],
        lambda self, batch, out: (
            out + batch.take(remembered(self, "kept", lambda: batch.graph.in_degree[:, None]))
        ),
    ],
}


class Faulty(torch.nn.Linear):
    replayable = True

    def __init__(self, shapes, columns, fault):
        super().__init__(shapes.classes, columns)
        self.fault, self.loose = fault, [torch.rand(())]

    def forward(self, batch):
        return self.fault(self, batch, super().forward(batch.logits / 10))


def expert(fault):
    return lambda shapes: Faulty(shapes, shapes.outputs, fault)


def gate(fault, route=lambda indices, weights: (indices, weights, torch.zeros(()))):
    class Gate(Faulty):
        def __init__(self, shapes, count):
            super().__init__(shapes, count, fault)

        def forward(self, batch):
            weights = super().forward(batch)
            return route(torch.arange(weights.shape[-1]).expand_as(weights), weights)

    return Gate


def calibrator(fault=lambda self, batch, out: out, **overrides):
    def build(self, shapes):
        return Faulty(shapes, shapes.classes, fault)

    members = {"needs_graph": True, "build": build} | overrides
    return type("Method", (calkit.IterativeCalibrator,), members)


def peeking(self, graph, logits, labels, *, calibration, train):
    return calkit.Calibrator.fit(self, graph, logits, labels, calibration=torch.arange(60, len(logits)))


def loss(fault):
    class Loss(torch.nn.Module):
        replayable = True

        def __init__(self, *, multilabel: bool = False):
            super().__init__()
            self.multilabel = multilabel

        def forward(self, logits, labels):
            return fault(self, logits, labels)

    return Loss


def nll(self, logits, labels):
    batch = calkit.nn.LabelledBatch(logits, labels, self.multilabel)
    return -batch.mean(batch.log_likelihood)


LOSS_FAULTS = {
    "runs": lambda self, z, y: z.no_such_method(),
    "shapes": lambda self, z, y: nll(self, z, y).expand(2),
    "finite": lambda self, z, y: nll(self, z, y) + zero(z.softmax(1).log()),
    "gradients": lambda self, z, y: nll(self, z.detach(), y),
    "lower is better": lambda self, z, y: -nll(self, z, y),
    "no parameters": lambda self, z, y: (
        nll(self, z, y) * remembered(self, "scale", lambda: torch.nn.Parameter(torch.ones(())))
    ),
    "inputs untouched": lambda self, z, y: nll(self, z.div_(2), y),
    "repeatable": lambda self, z, y: nll(self, z + torch.randn_like(z), y),
    "replayable": lambda self, z, y: nll(self, z, y) * next(remembered(self, "epoch", itertools.count)),
    "missing labels": lambda self, z, y: nll(self, z, y.clamp(min=0)),
}
NOT_FOR_CALIBRATORS = ("shapes", "same on any rows", "no label leak")
BROKEN = [
    *((make.__name__, rule, make(f)) for make in (expert, gate) for rule in FAULTS for f in FAULTS[rule]),
    *(("loss", rule, loss(fault)) for rule, fault in LOSS_FAULTS.items()),
    *(("calibrator", r, calibrator(FAULTS[r][0])) for r in FAULTS if r not in NOT_FOR_CALIBRATORS),
    ("expert", "shapes", lambda shapes: Faulty(shapes, shapes.classes, lambda self, batch, out: out)),
    ("expert", "shapes", expert(lambda self, batch, out: out.double())),
    ("gate", "shapes", gate(lambda *args: args[2], lambda indices, weights: (indices, weights))),
    ("gate", "shapes", gate(lambda *args: args[2], lambda i, weights: (i + 1, weights, zero(weights)))),
    ("calibrator", "shapes", calibrator(lambda self, batch, out: out.repeat(1, 2))),
    ("calibrator", "no label leak", calibrator(fit=peeking)),
    ("calibrator", "predictions kept", calibrator(keeps_predictions=True)),
    (
        "calibrator",
        "tasks",
        calibrator(lambda self, batch, out: out / (1 + degree(batch)), needs_graph=False),
    ),
]


@pytest.mark.parametrize(
    ("kind", "rule", "factory"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case[0] == "calibrator")) for case in BROKEN],
)
def test_a_broken_plugin_is_told_the_rule_and_the_fix(kind, rule, factory):
    if rule == "replayable" and not calkit.backend_name(torch.device("cpu")).startswith("native"):
        pytest.skip("the portable back end replays nothing")
    with pytest.raises(ConformanceError) as error:
        check(kind, factory)
    (failure,) = [failure for failure in error.value.failures if failure.rule == rule]
    assert f"{kind} {factory.__name__.strip('<>')} (plugin {factory.__module__})" in str(failure)
    assert f"'{rule}'" in str(error.value) and f"Fix: {failure.fix}" in str(error.value)


def test_changing_a_cached_input_is_seen():
    fault = expert(
        lambda self, batch, out: out + batch.take(batch.context.cached(centred_logits).mul_(2))[:, :1]
    )
    with pytest.raises(ConformanceError, match="changes a cached input"):
        check("expert", fault)


def test_without_their_faults_those_plugins_pass():
    for make in expert, gate, calibrator:
        check(make.__name__, make(lambda self, batch, out: out))
    check("loss", loss(nll))


def test_every_rule_has_a_broken_plugin():
    kinds = RULES.keys() - {"classifier", "dataset", "rule"}  # which have test files of their own
    assert {case[:2] for case in BROKEN} == {(kind, rule.name) for kind in kinds for rule in RULES[kind]}


@pytest.mark.parametrize(
    ("rule", "message"), [("runs", r"no_such_method.*test_conformance.py, line \d+"), ("shapes", "359, 1")]
)
def test_an_unusable_plugin_gets_one_message(rule, message):
    with pytest.raises(ConformanceError, match=message) as error:
        check("expert", expert(FAULTS[rule][0]))
    assert len(error.value.failures) == 1


def test_a_check_leaves_the_process_as_it_was():
    state, names = torch.get_rng_state(), len(calkit.Registry().entries())
    with torch.no_grad():
        check("expert", expert(lambda self, batch, out: out))
    assert torch.equal(state, torch.get_rng_state()) and len(calkit.Registry().entries()) == names


def test_the_command_checks_just_the_given_plugins(cli, write):
    sound = (EXAMPLES[0].parent / "neighbours.py").read_text()
    write(
        "bad.py", sound.replace('"neighbours"', '"bad"').replace(".context.logits", ".context.logits.relu_()")
    )
    result = cli("check", "-p", write("good.py", sound))
    assert (result.status, result.out.split()[:3], result.out.count("\n")) == (
        0,
        ["ok", "expert", "neighbours"],
        1,
    )
    result = cli("check", "-p", "good.py", "-p", "bad.py")
    assert result.status == 1 and "ok      expert neighbours" in result.out
    assert "The expert bad (plugin bad.py) breaks the rule 'inputs untouched'" in result.out


def test_the_command_takes_specs(cli):
    assert cli("check", "focal:gamma=3").out.startswith("ok      loss focal:gamma=3")
    for spec, hint in ("focal:gama=3", "'gamma'"), ("focl", "'focal'"), ("my_own_file.py", "-p"):
        result = cli("check", spec)
        assert result.status == 2 and hint in result.err
