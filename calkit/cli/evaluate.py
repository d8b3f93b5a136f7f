"""`calkit evaluate`: scores for predictions in files."""

import json
from typing import TYPE_CHECKING, Any

from calkit.cli import files
from calkit.cli.options import Json
from calkit.utils.files import blaming

if TYPE_CHECKING:
    from calkit.io import Inputs
    from calkit.task import Task


def evaluate(
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    labels: files.Labels,
    nodes: files.Scored = None,
    edges: files.Edges = None,
    pairs: files.Pairs = None,
    types: files.Types = None,
    node_type: files.NodeType = None,
    weights: files.Weights = None,
    groups: files.Groups = None,
    decisions: files.Decisions = None,
    report: files.Report = None,
    classes: files.Classes = None,
    directed: files.Directed = False,
    multilabel: files.Multilabel = False,
    quiet: files.Quiet = False,
    as_json: Json = False,
) -> None:
    """Score logits or probabilities against the true labels."""
    import torch

    import calkit
    from calkit.task import Task

    files.require_scores(logits, probs)
    paths: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "labels": labels,
        "test": nodes,
        "edges": edges,
        "pairs": pairs,
        "types": types,
    }
    paths |= {"weights": weights, "groups": groups, "decisions": decisions}
    files.protect(report, paths.values())
    data = calkit.io.load_inputs(
        **paths,
        node_type=node_type,
        directed=directed,
        multilabel=multilabel,
        class_names=files.class_list(classes),
    )
    if nodes is None:
        with blaming(labels):
            data.require_labels(torch.arange(len(data.nodes)), " Choose the nodes to score with --nodes.")
    chosen: dict[str, Any] = {
        "nodes": data.test,
        "graph": data.graph,
        "pairs": data.pairs,
        "weights": data.weights,
        "multilabel": multilabel,
    }
    scores = calkit.evaluate(data.labels, logits=data.logits, probs=data.probs, groups=data.groups, **chosen)
    task = Task.of(multilabel)
    if data.decisions is not None:
        scores["decisions"] = {data.decisions.form: _decision_results(data, task)}
    if report is not None:
        drawn = calkit.report.diagnostics(
            task.probs(task.read_scores(data.logits, data.probs)), data.labels, **chosen
        )
        calkit.report.write_scores_report(report, {"scores": scores}, diagnostics={"scores": drawn})
    files.tell(data, quiet)
    if as_json:
        for results in scores.get("decisions", {}).values():
            del results["diagnostics"]
        print(json.dumps(scores, indent=2))
    else:
        calkit.report.print_scores(scores)


def _decision_results(data: "Inputs", task: "Task") -> dict[str, Any]:
    from calkit.rules import Choices

    probs = task.probs(task.read_scores(data.logits, data.probs))
    graph = data.graph if data.pairs is None else None
    choices = Choices(
        **vars(data.decisions), probs=probs, task=task, graph=graph, class_names=data.class_names
    )
    return choices.results(data.labels, nodes=data.test, weights=data.weights, groups=data.groups)
