"""The table of docs/fraud.md: the tutorial's class-weighted GraphSAGE on a real graph.

python -m benchmarks.tolokers
"""

from collections import defaultdict

import torch
import typer
from torch_geometric.data import Data

import calkit
from benchmarks.decisions import mean, table
from examples.fraud.accounts import train

SCORES = {
    "mean": "Mean P(banned)",
    "ece_positive": "`ece_positive`",
    "ece_positive_floor": "Its floor",
    "roc_auc": "ROC AUC",
    "average_precision": "Average precision",
    "nll": "NLL",
}
METHODS = {"`ts`": "ts", "`evidence`": "evidence", "`evidence:rerank=false`": "evidence:rerank=false"}


def main(runs: int = 3) -> None:
    dataset, found = calkit.data.load_dataset("tolokers"), defaultdict(list)
    graph, labels = dataset.graph, dataset.labels
    features = graph.features if isinstance(graph.features, torch.Tensor) else graph.features.to_dense()
    for seed in range(runs):
        torch.manual_seed(seed)
        split = calkit.data.random_split(labels, seed)
        data = Data(features, graph.edge_index, y=labels, train_mask=split.train)
        logits = train(data, epochs=100)(data.x, data.edge_index)
        nodes = {"calibration": split.calibration, "train": split.train}
        results = {"uncalibrated": logits[:, 0].sigmoid()}
        for name, spec in METHODS.items():
            model = calkit.calibrator(spec).fit(graph, logits, labels, **nodes)
            results[name] = model.predict_proba(graph, logits)[:, -1]
        model = calkit.calibrator("evidence").fit(None, logits, labels, **nodes)
        results["`evidence` without the graph"] = model.predict_proba(None, logits)[:, -1]
        for name, probs in results.items():
            scores = calkit.evaluate(labels, probs=probs, nodes=split.test)
            found[name].append(scores | {"mean": float(probs[split.test].mean())})
    table(
        "",
        list(SCORES.values()),
        {name: [f"{mean(each, s):.3f}" for s in SCORES] for name, each in found.items()},
    )


if __name__ == "__main__":
    typer.run(main)
