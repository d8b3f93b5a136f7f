"""`calkit apply`: calibrated predictions from a saved calibrator."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calkit.cli import files
from calkit.cli.options import Backend, BackendOption, Device, Plugins
from calkit.errors import InputError
from calkit.utils.files import blaming

if TYPE_CHECKING:
    from calkit.calibration.calibrator import Calibrator
    from calkit.io import Layout

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A calibrator that `calkit fit` saved.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The .csv, .tsv, .parquet, .npy, .npz, .pt or .safetensors to write."),
]
Suspects = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Print the N nodes where the classifier is most likely wrong."),
]


def apply(
    model: Model,
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    edges: files.Edges = None,
    features: files.Features = None,
    train: files.Train = None,
    known: files.Known = None,
    out: Out = None,
    suspects: Suspects = None,
    directed: files.Directed = False,
    quiet: files.Quiet = False,
    plugins: Plugins = None,
    device: Device = "auto",
    backend: BackendOption = Backend.auto,
) -> None:
    """Turn your classifier's outputs into calibrated probabilities."""
    import calkit
    from calkit.cli.output import writers
    from calkit.cli.output.predictions import Predictions
    from calkit.ops.backend import resolve_device

    files.require_scores(logits, probs)
    paths: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "edges": edges,
        "features": features,
        "train": train,
        "known": known,
    }
    if out is not None:
        files.protect(out, [model, *paths.values(), *(plugins or ())])
        writers.check_output(out)
    elif suspects is None:
        raise InputError("Pass --out FILE, --suspects N, or both.")
    calibrator = calkit.load(model, plugins=plugins or ())
    with blaming(model):
        layout = calkit.io.Layout.from_metadata(calibrator.metadata)
        _require_suitable(calibrator, layout, edges, suspects)
    data = calkit.io.load_inputs(
        **paths, directed=directed or layout.directed, multilabel=calibrator.multilabel, fitted=layout
    ).to(resolve_device(device))
    if out is not None:
        writers.check_ids_fit(out, data.nodes.ids)
    with calkit.use_backend(backend.value):
        result = calibrator.predict(
            data.graph, data.logits, probs=data.probs, train=data.train, known=data.known
        )
    predictions = Predictions.of(result, data)
    if out is not None:
        writers.write_predictions(out, predictions)
    files.tell(
        data,
        quiet,
        f"Calibration changed {result.changed.sum():,} of {result.changed.numel():,} predictions.",
    )
    if suspects is not None:
        typer.echo(writers.as_text(predictions.suspects(suspects)), nl=False)


def _require_suitable(
    calibrator: "Calibrator", layout: "Layout", edges: str | None, suspects: int | None
) -> None:
    if edges is None and (
        calibrator.needs_graph or (layout.has_edges and "graph" in calibrator.fitted.reads)
    ):
        raise InputError("this calibrator reads the graph. Pass --edges.")
    if suspects is not None and calibrator.multilabel:
        raise InputError(
            "this calibrator is for several labels per item, but --suspects needs a single answer."
        )
