"""The table of docs/weights.md: what ten times as many random edges of weight 1e-4 cost.

python -m benchmarks.edge_weights

The classifier is a GCN on the clean graph, so only the calibrator sees the random edges.
"""

import warnings

import numpy as np
import torch
import typer

import calkit
from benchmarks.decisions import table
from calkit.classifiers import train_classifier
from calkit.data import load_dataset, random_split

GRAPHS = ("cora", "citeseer", "pubmed")
CALIBRATORS = ("evidence", "gets")
TIMES, FAINT = 10, 1e-4


def with_random_edges(graph: calkit.Graph, seed: int) -> calkit.Graph:
    edges = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
    count = TIMES * edges.shape[1] // 2  # each goes both ways
    noise = torch.randint(graph.num_nodes, (2, count), generator=torch.Generator().manual_seed(seed))
    weights = torch.cat([torch.ones(edges.shape[1]), torch.full((count,), FAINT)])
    return calkit.Graph(
        torch.cat([edges, noise], 1), features=graph.features, weights=weights, undirected=True
    )


def one_run(name: str, seed: int, specs: list[str]) -> dict[str, list[float]]:
    """For each calibrator, the test NLL of `ts`, and its own on the three graphs."""
    data = load_dataset(name)
    train, calibration, test = random_split(data.labels, seed)
    logits = train_classifier(
        "gcn", data.graph, data.labels, data.classes, train=train, validation=calibration, seed=seed
    )

    def nll(spec: str, graph: calkit.Graph) -> float:
        model = calkit.calibrator(spec).fit(graph, logits, data.labels, calibration=calibration, train=train)
        return calkit.evaluate(data.labels, probs=model.predict_proba(graph, logits), nodes=test)["nll"]

    noisy, plain = with_random_edges(data.graph, seed), nll("ts", data.graph)
    return {
        spec: [plain, *(nll(spec, graph) for graph in (data.graph, noisy, noisy.without_weights()))]
        for spec in specs
    }


def main(runs: int = 5, seed: int = 0, calibrator: list[str] = list(CALIBRATORS)) -> None:  # noqa: B006
    rows = {}
    for name in GRAPHS:
        found = [one_run(name, run, calibrator) for run in range(seed, seed + runs)]
        for spec in calibrator:
            plain, *others = np.mean([run[spec] for run in found], axis=0)
            rows[f"`{spec}`, {name.title()}"] = [f"{1 - nll / plain:z.1%}" for nll in others]
    table(
        "Fall in NLL from `ts`",
        ["clean graph", "with the random edges", "their weights ignored"],
        dict(sorted(rows.items())),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    typer.run(main)
