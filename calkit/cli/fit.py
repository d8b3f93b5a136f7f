"""`calkit fit`: from files to a saved calibrator."""

from pathlib import Path
from typing import Annotated, Any

import typer

from calkit.cli import files
from calkit.cli.options import Backend, BackendOption, Device, Plugins
from calkit.errors import InputError

Spec = Annotated[str, typer.Option("--calibrator", "-c", metavar="SPEC", help="NAME or NAME:key=value,...")]
Out = Annotated[Path, typer.Option(metavar="MODEL", help="The .safetensors file to write.")]
EmbedLabels = Annotated[
    bool, typer.Option("--embed-labels", help="Save the known labels too, so that apply needs no --known.")
]
Check = Annotated[
    bool, typer.Option(help="Cross-validate on the calibration nodes, and say whether it helped.")
]


def fit(
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    labels: files.Labels,
    calibration: files.Calibration,
    train: files.Train = None,
    edges: files.Edges = None,
    features: files.Features = None,
    weights: files.Weights = None,
    groups: files.Groups = None,
    spec: Spec = "evidence",
    out: Out,
    check: Check = True,
    report: files.Report = None,
    classes: files.Classes = None,
    directed: files.Directed = False,
    multilabel: files.Multilabel = False,
    embed_labels: EmbedLabels = False,
    quiet: files.Quiet = False,
    plugins: Plugins = None,
    device: Device = "auto",
    backend: BackendOption = Backend.auto,
) -> None:
    """Fit a calibrator to your classifier's outputs, save it, and say whether it helps."""
    import calkit
    from calkit.calibration.examples import Examples
    from calkit.ops.backend import resolve_device
    from calkit.task import Task

    files.require_scores(logits, probs)
    paths: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "labels": labels,
        "calibration": calibration,
        "train": train,
        "edges": edges,
        "features": features,
        "weights": weights,
        "groups": groups,
    }
    files.protect(out, [*paths.values(), *(plugins or ())])
    files.protect(report, [*paths.values(), *(plugins or ())])
    _require_compatible(out, check, report, groups)
    model = calkit.calibrator(spec, plugins=plugins or ())
    if multilabel:
        model.require_task(Task.of(multilabel))
    if model.needs_graph and edges is None:
        raise InputError(f"{model.name} needs the graph. Pass --edges, or choose a calibrator such as -c ts.")
    data = calkit.io.load_inputs(
        **paths, directed=directed, multilabel=multilabel, class_names=files.class_list(classes)
    ).to(resolve_device(device))
    task, nodes = Task.of(multilabel), (data.calibration, data.train)
    examples = Examples.of(task, data.graph, data.logits, data.probs, data.labels, *nodes, data.weights)
    with calkit.use_backend(backend.value):
        model.state = model.fit_state(examples, examples.problems())
        model.metadata.update(data.layout.as_metadata())
        model.save(out, embed_labels=embed_labels)
        files.tell(data, quiet)
        print(f"Fitted {model.name} for {data.classes} classes, and wrote {out}.", flush=True)
        if check:
            from calkit.cli.output.check import show_check

            show_check(model, examples, data, report)


def _require_compatible(out: Path, check: bool, report: Path | None, groups: str | None) -> None:
    if not check and (report or groups):
        raise InputError("--report and --groups are for the check, so they do not go with --no-check.")
    if report is not None and report.resolve() == out.resolve():
        raise InputError(f"--out and --report are both {out}. Give each a file of its own.")
