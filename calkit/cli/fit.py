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


def fit(
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    labels: files.Labels,
    calibration: files.Calibration,
    train: files.Train = None,
    edges: files.Edges = None,
    features: files.Features = None,
    spec: Spec = "evidence",
    out: Out,
    classes: files.Classes = None,
    directed: files.Directed = False,
    multilabel: files.Multilabel = False,
    embed_labels: EmbedLabels = False,
    quiet: files.Quiet = False,
    plugins: Plugins = None,
    device: Device = "auto",
    backend: BackendOption = Backend.auto,
) -> None:
    """Fit a calibrator to your classifier's outputs, and save it."""
    import calkit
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
    }
    files.protect(out, [*paths.values(), *(plugins or ())])
    model = calkit.calibrator(spec, plugins=plugins or ())
    if multilabel:
        model.require_task(Task.of(multilabel))
    if model.needs_graph and edges is None:
        raise InputError(f"{model.name} needs the graph. Pass --edges, or choose a calibrator such as -c ts.")
    data = calkit.io.load_inputs(
        **paths, directed=directed, multilabel=multilabel, class_names=files.class_list(classes)
    ).to(resolve_device(device))
    with calkit.use_backend(backend.value):
        model.fit(
            data.graph,
            data.logits,
            data.labels,
            probs=data.probs,
            calibration=data.calibration,
            train=data.train,
            multilabel=multilabel,
        )
    model.metadata.update(data.layout.as_metadata())
    model.save(out, embed_labels=embed_labels)
    files.tell(data, quiet)
    print(f"Fitted {model.name} for {data.classes} classes, and wrote {out}.")
