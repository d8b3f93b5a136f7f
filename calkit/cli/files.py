"""The options by which `fit`, `apply` and `evaluate` name their files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calkit.errors import InputError
from calkit.utils.files import protect_inputs
from calkit.utils.progress import hidden_progress

if TYPE_CHECKING:
    from calkit.io import Inputs

NAMING_COLUMNS = (
    "To name columns, write FILE::COLUMN,COLUMN,KEY=VALUE, as in nodes.csv::mature,id=new_id or "
    "nodes.csv::logit_*. The keys are id, skip, unknown (a label), value (of a split), header and sheet; "
    "for edges also weight, source_type, target_type and relation."
)


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text, show_default=False)


Logits = Annotated[str | None, _file("The classifier's logits: a row per node, a column per class.")]
Probs = Annotated[str | None, _file("Probabilities, in place of --logits.")]
Labels = Annotated[str, _file("The true classes, as numbers or names; -1, -100 or empty where unknown.")]
Known = Annotated[str | None, _file("The labels that are known, for calibrators that read them.")]
Edges = Annotated[
    list[str] | None,
    _file("An edge list, an edge_index or an adjacency matrix. Repeat it for each relation."),
]
Types = Annotated[str | None, _file("Each node's type, if the edges do not say it.")]
NodeType = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="In a typed graph, the nodes that scores and labels are for."),
]
Pairs = Annotated[str | None, _file("For links: the two nodes that each row of scores is about.")]
Features = Annotated[str | None, _file("A row of numbers per node.")]
Calibration = Annotated[str, _file("The nodes to fit on, held out from training: ids or a mask.")]
Train = Annotated[str | None, _file("The nodes that the classifier was trained on: ids or a mask.")]
HeldOut = Annotated[
    str | None, _file("For a rule: labelled nodes, unseen by the classifier, that set its threshold.")
]
Decisions = Annotated[str | None, _file("What `calkit apply` wrote for a rule. They are scored too.")]
Scored = Annotated[str | None, _file("The nodes to score: ids or a mask. All by default.")]
Weights = Annotated[str | None, _file("Sample weights: a number per node, not negative.")]
Groups = Annotated[str | None, _file("A name per node, such as its region. Each group is scored too.")]
Report = Annotated[Path | None, _file("Also write the scores and their diagrams to this HTML page.")]
Directed = Annotated[bool, typer.Option("--directed", help="Do not add the reverse of each edge.")]
Multilabel = Annotated[
    bool, typer.Option("--multilabel", help="Each column is a yes-or-no label of its own.")
]
Classes = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="The classes of the columns, if the file does not name them."),
]


def _hide_bars(context: typer.Context, quiet: bool) -> bool:
    if quiet:
        context.with_resource(hidden_progress())
    return quiet


Quiet = Annotated[
    bool,
    typer.Option(
        "--quiet", "-q", callback=_hide_bars, help="Show no progress, nor what was read from each file."
    ),
]


def class_list(classes: str | None) -> list[str] | None:
    return None if classes is None else [name.strip() for name in classes.split(",")]


def protect(out: Path | None, inputs: Iterable[Any]) -> None:
    from calkit.io.spec import FileSpec, each_file

    specs = [FileSpec.parse(file) for files in inputs for file in each_file(files)]
    protect_inputs(filter(None, [out]), [path for spec in specs for path in spec.files()])


def tell(data: "Inputs", quiet: bool, *more: str) -> None:
    """Say what was read. Commands do so once they have succeeded, so that a refusal stays one message."""
    for line in () if quiet else (*data.summary, *more):
        typer.echo(line, err=True)


def require_scores(logits: str | None, probs: str | None) -> None:
    if (logits is None) == (probs is None):
        raise InputError("Pass exactly one of --logits and --probs.")
