"""`calkit run`: train, calibrate, score and report."""

import sys
from typing import Annotated, Any

import typer

from calkit.cli.files import NodeType, Quiet, Types
from calkit.cli.options import Backend, Plugins

FILES = (
    "edges",
    "types",
    "pairs",
    "features",
    "labels",
    "logits",
    "probs",
    "train",
    "calibration",
    "test",
    "groups",
)
Names = list[str] | None
Text = str | None


def _option(flags: str, metavar: str, help: str) -> Any:
    return typer.Option(*flags.split(), metavar=metavar, help=help, show_default=False)


def run(
    datasets: Annotated[
        Names, _option("--dataset", "NAME|PATH", "A named dataset or a file. Repeatable. Default: generated.")
    ] = None,
    classifiers: Annotated[
        Names,
        _option(
            "--classifier", "SPEC", "gcn (default), appnp, sage, resgcn, gat, gin or your own. Repeatable."
        ),
    ] = None,
    calibrators: Annotated[
        Names,
        _option(
            "--calibrator -c", "SPEC", "NAME[:key=value,...]. Repeatable. Default: ts, cagcn, gets, evidence."
        ),
    ] = None,
    losses: Annotated[
        Names, _option("--loss", "SPEC", "The classifier's loss. Repeatable. Default: nll.")
    ] = None,
    rules: Annotated[
        Names,
        _option("--rule", "SPEC", "Also decide with each calibrator: sets, abstain or flag. Repeatable."),
    ] = None,
    plugins: Plugins = None,
    experts: Annotated[
        Names, _option("--expert", "NAME", "Add an expert to each mixture. Repeatable.")
    ] = None,
    gate: Annotated[Text, _option("--gate", "NAME", "The gate of each mixture.")] = None,
    shifts: Annotated[
        Names,
        _option("--shift", "SPEC", "Also test under resolution, size, degree, edges or noise. Repeatable."),
    ] = None,
    runs: Annotated[int | None, _option("--runs", "N", "Runs, each with its own seed. Default: 3.")] = None,
    seed: Annotated[int | None, _option("--seed", "S", "Run r has the seed S + r. Default: 0.")] = None,
    epochs: Annotated[
        int | None, _option("--epochs", "N", "The most epochs to train a classifier for.")
    ] = None,
    ensemble: Annotated[
        int | None, _option("--ensemble", "N", "Also compare an ensemble of N seeds of each classifier.")
    ] = None,
    protocol: Annotated[
        Text,
        _option("--protocol", "NAME", "standard (default), or paper: as the GETS authors' code does it."),
    ] = None,
    split: Annotated[
        Text, _option("--split", "NAME", "random (default), or published: the dataset's own.")
    ] = None,
    links: Annotated[
        Text,
        _option("--links", "NEGATIVES", "Predict held-out edges, among random or hard negatives."),
    ] = None,
    edges: Annotated[
        Names, _option("--edges", "FILE", "Your own graph. Repeat it for each relation.")
    ] = None,
    types: Types = None,
    node_type: NodeType = None,
    pairs: Annotated[Text, _option("--pairs", "FILE", "The pairs of nodes that your logits score.")] = None,
    features: Annotated[Text, _option("--features", "FILE", "Your nodes' features.")] = None,
    labels: Annotated[Text, _option("--labels", "FILE", "Your nodes' labels.")] = None,
    logits: Annotated[
        Names, _option("--logits", "FILE", "Your classifier's logits; then none is trained. Repeatable.")
    ] = None,
    probs: Annotated[
        Names, _option("--probs", "FILE", "Probabilities, in place of logits. Repeatable.")
    ] = None,
    train: Annotated[Text, _option("--train", "FILE", "The classifier's training nodes.")] = None,
    calibration: Annotated[Text, _option("--calibration", "FILE", "The nodes to fit calibrators on.")] = None,
    test: Annotated[Text, _option("--test", "FILE", "The nodes to score.")] = None,
    groups: Annotated[Text, _option("--groups", "FILE", "A name per node. Each group is scored too.")] = None,
    classes: Annotated[
        Text, _option("--classes", "A,B,...", "The class of each column of the logits.")
    ] = None,
    multilabel: Annotated[
        bool | None, typer.Option("--multilabel", help="Labels are columns of 0 and 1.")
    ] = None,
    directed: Annotated[bool | None, typer.Option("--directed", help="Keep edges one-way.")] = None,
    quiet: Quiet = False,
    device: Annotated[Text, _option("--device", "D", "auto (default), cpu, cuda or cuda:N.")] = None,
    backend: Annotated[Backend | None, typer.Option(help="Compiled kernels (native) or plain torch.")] = None,
    config: Annotated[
        Text, _option("--config", "FILE.toml", "Settings and grids. Flags override it.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Cells to run at once.")] = 1,
    scheduler: Annotated[
        Text, _option("--scheduler", "ADDRESS", "Run the cells on this Dask cluster.")
    ] = None,
    out: Annotated[
        str,
        typer.Option(metavar="DIR", help="For results, the report, and the cells that a rerun resumes from."),
    ] = "calkit-results",
) -> None:
    """Train classifiers, calibrate them and compare the results."""
    flags = {name: value for name, value in locals().items() if value is not None}
    from calkit.experiment import run_experiment
    from calkit.report import print_table, write_report

    try:
        results = run_experiment(_settings(flags), out, jobs=jobs, scheduler=scheduler, progress=not quiet)
    except KeyboardInterrupt:
        print(f"Stopped. Finished cells are kept in {out}: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    print_table(results)
    print(f"\nReport: {write_report(results, out)[-1]}")
    if results["failures"]:
        raise typer.Exit(1)


def _settings(flags: dict[str, Any]) -> Any:
    """The config file's settings, overridden by the flags."""
    import msgspec

    from calkit.experiment.config import SCORES, Config, make_config, read_config

    settings = msgspec.to_builtins(read_config(flags["config"]) if "config" in flags else Config())
    if flags.keys() & SCORES:
        settings["files"] = {role: file for role, file in settings["files"].items() if role not in SCORES}
    settings["files"] |= {role: flags[role] for role in FILES if role in flags}
    if "classes" in flags:
        flags["classes"] = [name.strip() for name in flags["classes"].split(",")]
    if "calibrators" in flags:
        settings["grid"] = {}
    if "plugins" in flags:
        flags["plugins"] = [*settings["plugins"], *flags["plugins"]]
    return make_config(settings | msgspec.to_builtins({key: flags[key] for key in settings.keys() & flags}))
