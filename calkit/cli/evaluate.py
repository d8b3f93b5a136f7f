"""`calkit evaluate`: scores for predictions in files."""

import json

from calkit.cli import files
from calkit.cli.options import Json
from calkit.utils.files import blaming


def evaluate(
    *,
    logits: files.Logits = None,
    probs: files.Probs = None,
    labels: files.Labels,
    nodes: files.Scored = None,
    edges: files.Edges = None,
    classes: files.Classes = None,
    directed: files.Directed = False,
    multilabel: files.Multilabel = False,
    quiet: files.Quiet = False,
    as_json: Json = False,
) -> None:
    """Score logits or probabilities against the true labels."""
    import torch

    import calkit

    files.require_scores(logits, probs)
    data = calkit.io.load_inputs(
        logits=logits,
        probs=probs,
        labels=labels,
        test=nodes,
        edges=edges,
        directed=directed,
        multilabel=multilabel,
        class_names=files.class_list(classes),
    )
    if nodes is None:
        with blaming(labels):
            data.require_labels(torch.arange(len(data.nodes)), " Choose the nodes to score with --nodes.")
    scores = calkit.evaluate(
        data.labels,
        logits=data.logits,
        probs=data.probs,
        nodes=data.test,
        graph=data.graph,
        multilabel=multilabel,
    )
    files.tell(data, quiet)
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        calkit.report.print_scores(scores)
