"""`calkit fit`: from files to a saved calibrator."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calkit.cli import files, large
from calkit.cli.options import Backend, BackendOption, Device, Plugins
from calkit.errors import InputError

if TYPE_CHECKING:
    from calkit.calibration.examples import Examples
    from calkit.io import Inputs
    from calkit.rules import Rule
    from calkit.task import Task

DEFAULT_CALIBRATOR = "evidence"

Spec = Annotated[
    str | None,
    typer.Option("--calibrator", "-c", metavar="SPEC", help="NAME[:key=value,...]. Default: evidence."),
]
RuleSpec = Annotated[
    str | None,
    typer.Option("--rule", metavar="SPEC", help="Also decide, with a guarantee: sets, abstain or flag."),
]
Out = Annotated[Path, typer.Option(metavar="MODEL", help="The .safetensors file to write.")]
EmbedLabels = Annotated[
    bool, typer.Option("--embed-labels", help="Save the known labels too, so that apply needs no --known.")
]
Check = Annotated[
    bool, typer.Option(help="Cross-validate on the calibration nodes, and say whether it helped.")
]


@large.within_memory
def fit(
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    labels: files.Labels,
    calibration: files.Calibration,
    train: files.Train = None,
    edges: files.Edges = None,
    pairs: files.Pairs = None,
    types: files.Types = None,
    node_type: files.NodeType = None,
    features: files.Features = None,
    weights: files.Weights = None,
    groups: files.Groups = None,
    spec: Spec = None,
    rule_spec: RuleSpec = None,
    held_out: files.HeldOut = None,
    out: Out,
    check: Check = True,
    report: files.Report = None,
    classes: files.Classes = None,
    directed: files.Directed = False,
    multilabel: files.Multilabel = False,
    embed_labels: EmbedLabels = False,
    memory: large.Memory = None,
    spill: large.Spill = None,
    scheduler: large.Scheduler = None,
    quiet: files.Quiet = False,
    plugins: Plugins = None,
    device: Device = "auto",
    backend: BackendOption = Backend.auto,
) -> None:
    """Fit a calibrator to your classifier's outputs, save it, and say whether it helps."""
    import calkit
    from calkit.calibration.prior import base_rate, base_rate_note
    from calkit.cli import rules
    from calkit.ops.devices import resolve_device
    from calkit.registry import registry_with
    from calkit.task import Task

    files.require_scores(logits, probs)
    paths: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "labels": labels,
        "calibration": calibration,
        "train": train,
        "edges": edges,
        "pairs": pairs,
        "types": types,
        "features": features,
        "weights": weights,
        "groups": groups,
        "held_out": held_out,
    }
    files.protect(out, [*paths.values(), *(plugins or ())])
    files.protect(report, [*paths.values(), *(plugins or ())])
    registry = registry_with(plugins or ())
    rule = None if rule_spec is None else rules.make_rule(registry, rule_spec, spec)
    _require_compatible(out, check, report, groups, rule, held_out)
    model = (
        registry.calibrator(DEFAULT_CALIBRATOR if spec is None else spec) if rule is None else rule.calibrator
    )
    if (task := Task.of(multilabel, "node" if pairs is None else "pair")) != Task():
        model.require_task(task)
    if model.needs_graph and edges is None:
        raise InputError(f"{model.name} needs the graph. Pass --edges, or choose a calibrator such as -c ts.")
    data = calkit.io.load_inputs(
        **paths,
        node_type=node_type,
        plain_edges=model.released,
        directed=directed,
        multilabel=multilabel,
        class_names=files.class_list(classes),
    ).to(resolve_device(device))
    examples = _examples(data, task)
    with calkit.use_backend(backend.value):
        model.metadata.update(data.layout.as_metadata())
        if rule is None:
            model.state = model.fit_state(examples, examples.problems())
        else:
            rules.fit_rule(rule, examples, data)
        (rule or model).save(out, embed_labels=embed_labels)
        files.tell(data, quiet)
        fitted = model.name if rule is None else f"{rule.name} on {model.name}"
        print(f"Fitted {fitted} for {data.classes} classes, and wrote {out}.", flush=True)
        if check:
            from calkit.cli.output.check import show_check

            show_check(
                model, examples, data, report, rules.held_out_results(rule, examples, data) if rule else {}
            )
        elif rule is not None:
            print(rule.certificate.summary)
        if pairs is not None and not check:
            print(base_rate_note(base_rate(task, model.fitted.class_shares or [])))


def _examples(data: "Inputs", task: "Task") -> "Examples":
    """Any held-out nodes are among their calibration nodes."""
    from calkit.calibration.examples import Examples
    from calkit.rules.request import with_held_out

    nodes = data.calibration
    if data.held_out is not None:
        nodes = with_held_out(task, data.logits, data.probs, nodes, data.train, data.held_out)[0]
    return Examples.of(
        task, data.graph, data.logits, data.probs, data.labels, nodes, data.train, data.weights, data.pairs
    )


def _require_compatible(
    out: Path, check: bool, report: Path | None, groups: str | None, rule: "Rule | None", held_out: str | None
) -> None:
    if held_out and rule is None:
        raise InputError("--held-out is for the threshold of a rule. Pass --rule too.")
    if rule is not None and rule.needs_groups:
        rule.require_groups(groups is not None)
        groups = None
    if not check and (report or groups):
        raise InputError("--report and --groups are for the check, so they do not go with --no-check.")
    if report is not None and report.resolve() == out.resolve():
        raise InputError(f"--out and --report are both {out}. Give each a file of its own.")
