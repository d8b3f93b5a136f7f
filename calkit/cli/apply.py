"""`calkit apply`: calibrated predictions from a saved calibrator."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calkit.cli import files, large
from calkit.cli.options import Backend, BackendOption, Device, Plugins
from calkit.errors import InputError
from calkit.utils.files import blaming

if TYPE_CHECKING:
    from calkit.calibration.calibrator import Calibrator
    from calkit.calibration.prediction import Prediction
    from calkit.io import Inputs, Layout
    from calkit.rules import Decision

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A calibrator or rule that `calkit fit` saved.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The .csv, .tsv, .parquet, .npy, .npz, .pt or .safetensors to write."),
]
Suspects = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Print the N nodes where the classifier is most likely wrong."),
]
Groups = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A name per node, for a rule that makes its promise by group."),
]
Prior = Annotated[
    str | None,
    typer.Option(
        metavar="SHARES",
        help="The class shares here, if they are not those of the calibration nodes: "
        "0.99,0.01 or fraud=0.01, or estimate.",
    ),
]


@large.within_memory
def apply(
    model: Model,
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    edges: files.Edges = None,
    pairs: files.Pairs = None,
    types: files.Types = None,
    node_type: files.NodeType = None,
    features: files.Features = None,
    train: files.Train = None,
    known: files.Known = None,
    held_out: files.HeldOut = None,
    groups: Groups = None,
    prior: Prior = None,
    out: Out = None,
    suspects: Suspects = None,
    directed: files.Directed = False,
    memory: large.Memory = None,
    spill: large.Spill = None,
    scheduler: large.Scheduler = None,
    quiet: files.Quiet = False,
    plugins: Plugins = None,
    device: Device = "auto",
    backend: BackendOption = Backend.auto,
) -> None:
    """Turn your classifier's outputs into calibrated probabilities and, with a rule, into decisions."""
    import calkit
    from calkit.cli import rules
    from calkit.cli.output import writers
    from calkit.cli.output.predictions import Predictions
    from calkit.ops.devices import resolve_device

    files.require_scores(logits, probs)
    paths: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "edges": edges,
        "pairs": pairs,
        "types": types,
        "features": features,
        "train": train,
        "known": known,
        "held_out": held_out,
        "groups": groups,
    }
    if out is not None:
        files.protect(out, [model, *paths.values(), *(plugins or ())])
        writers.check_output(out)
    elif suspects is None:
        raise InputError("Pass --out FILE, --suspects N, or both.")
    loaded = calkit.load(model, plugins=plugins or ())
    if isinstance(loaded, calkit.Scorer):
        raise InputError(f"{model} is a scorer, for use in Python. Pass the calibrator's own file.")
    rule, calibrator = (loaded, loaded.calibrator) if isinstance(loaded, calkit.Rule) else (None, loaded)
    with blaming(model):
        if rule is None and (held_out or groups):
            raise InputError("it has no rule, which --held-out and --groups are for. Fit it with --rule.")
        layout = calkit.io.Layout.from_metadata(calibrator.metadata)
        _require_suitable(calibrator, layout, edges, pairs, suspects)
    data = calkit.io.load_inputs(
        **paths,
        node_type=node_type,
        plain_edges=not calibrator.fitted.edge_weights,
        directed=directed or layout.directed,
        multilabel=calibrator.multilabel,
        fitted=layout,
    ).to(resolve_device(device))
    if out is not None:
        writers.check_ids_fit(out, data.nodes.ids)
    shares = _shares(prior, data.class_names, calibrator.multilabel)
    arguments = {"probs": data.probs, "train": data.train, "known": data.known, "prior": shares}
    arguments["pairs"] = data.pairs
    with calkit.use_backend(backend.value):
        decision = None if rule is None else rules.apply_rule(rule, data, **arguments)
        result = decision.prediction if decision else calibrator.predict(data.graph, data.logits, **arguments)
    predictions = Predictions.of(result, data, decision)
    if out is not None:
        writers.write_predictions(out, predictions)
    files.tell(data, quiet, *_notes(result, decision, data), *_assumed(calibrator, prior))
    if suspects is not None:
        typer.echo(writers.as_text(predictions.suspects(suspects)), nl=False)


def _notes(result: "Prediction", decision: "Decision | None", data: "Inputs") -> list[str]:
    notes = [f"Calibration changed {result.changed.sum():,} of {result.changed.numel():,} predictions."]
    if result.prior is not None:
        pairs = zip(data.class_names, result.prior.tolist(), strict=True)
        notes.append(f"The class shares are {', '.join(f'{name}={share:.3g}' for name, share in pairs)}.")
    if decision is not None:
        count, nodes = int(decision.chosen.sum()), len(decision.chosen)
        outcomes = {
            "sets": f"A set has {count / nodes:.3g} classes on average.",
            "answers": f"{count:,} of {nodes:,} {data.nodes.kind}s are answered.",
            "flags": f"{count:,} of {nodes:,} {data.nodes.kind}s are flagged.",
        }
        notes += [decision.certificate.summary, outcomes[decision.form]]
    return notes


def _assumed(calibrator: "Calibrator", prior: str | None) -> list[str]:
    from calkit.calibration.prior import base_rate, base_rate_note

    state = calibrator.fitted
    is_open = prior is None and state.shapes.pairs and state.class_shares
    return [base_rate_note(base_rate(state.task, state.class_shares or []))] if is_open else []


def _shares(prior: str | None, class_names: list[str], multilabel: bool) -> str | list[float] | None:
    """Shares in the order of the classes. One class may be left out of named ones, and gets the rest."""
    if prior in (None, "estimate"):
        return prior
    items = [[part.strip() for part in item.rpartition("=")[::2]] for item in str(prior).split(",")]
    try:
        named = {name: float(share) for name, share in items}
    except ValueError:
        raise InputError(
            f"--prior takes shares such as 0.99,0.01 or fraud=0.01, or estimate, not {prior!r}."
        ) from None
    if named.keys() == {""}:
        return [float(share) for _, share in items]
    if named.keys() - class_names or len(named) < max(len(items), len(class_names) - (not multilabel)):
        raise InputError(f"--prior must name each of these once: {', '.join(class_names)}.")
    return [named.get(name, 1 - sum(named.values())) for name in class_names]


def _require_suitable(
    calibrator: "Calibrator",
    layout: "Layout",
    edges: list[str] | None,
    pairs: str | None,
    suspects: int | None,
) -> None:
    if edges is None and (
        calibrator.needs_graph or (layout.has_edges and "graph" in calibrator.fitted.reads)
    ):
        raise InputError("this calibrator reads the graph. Pass --edges.")
    if "pairs" in calibrator.fitted.reads and (pairs is None or (layout.has_edges and edges is None)):
        raise InputError("this calibrator is for pairs of a graph's nodes. Pass --pairs and --edges.")
    if suspects is not None and calibrator.multilabel:
        raise InputError(
            "this calibrator is for several labels per item, but --suspects needs a single answer."
        )
