"""The options by which `fit`, `apply` and `evaluate` name their files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from calkit.errors import InputError


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text, show_default=False)


Logits = Annotated[Path | None, _file("The classifier's logits: a row per node, a column per class.")]
Probs = Annotated[Path | None, _file("Probabilities, in place of --logits.")]
Labels = Annotated[Path, _file("The true classes, as numbers or names; -1 or empty where unknown.")]
Known = Annotated[Path | None, _file("The labels that are known, for calibrators that read them.")]
Edges = Annotated[Path | None, _file("An edge list, an edge_index or an adjacency matrix.")]
Features = Annotated[Path | None, _file("A row of numbers per node.")]
Calibration = Annotated[Path, _file("The nodes to fit on, held out from training: ids or a mask.")]
Train = Annotated[Path | None, _file("The nodes that the classifier was trained on: ids or a mask.")]
Scored = Annotated[Path | None, _file("The nodes to score: ids or a mask. All by default.")]
Directed = Annotated[bool, typer.Option("--directed", help="Do not add the reverse of each edge.")]
Multilabel = Annotated[
    bool, typer.Option("--multilabel", help="Each column is a yes-or-no label of its own.")
]
Classes = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="The classes of the columns, if the file does not name them."),
]


def class_list(classes: str | None) -> list[str] | None:
    return None if classes is None else [name.strip() for name in classes.split(",")]


def require_scores(logits: Path | None, probs: Path | None) -> None:
    if (logits is None) == (probs is None):
        raise InputError("Pass exactly one of --logits and --probs.")
