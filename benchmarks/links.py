"""The tables of docs/links.md. `calkit run --links` gives the same for other graphs and classifiers.

python -m benchmarks.links quality
python -m benchmarks.links signs soc-sign-bitcoinotc.csv
python -m benchmarks.links speed generated-arxiv
"""

import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor

import calkit
from benchmarks.harness import assert_close
from calkit.classifiers import fit_links
from calkit.data import Links, Split, load_dataset, split_edges
from calkit.graph.pairs import undirected_edges

GRAPHS = ("cora", "citeseer", "pubmed", "photo")
PLATT = "vs"  # with two classes, vector scaling is Platt scaling
TIME_CUTS = (0.5, 0.6, 0.7, 0.8)  # where the classifier's ratings end; a tenth each calibrates and is tested
SCIPY_PAIRS = 20_000  # at a time, which bounds its products
app = typer.Typer()


def scores_of(links: Links, scores: Tensor, later: calkit.Graph | None = None) -> list[float]:
    """The test NLL before, with Platt scaling and with evidence; the ROC AUC before and with evidence."""
    assert links.partition is not None
    _, calibration, test = links.partition
    found = [calkit.evaluate(links.labels, logits=scores, nodes=test)]
    for spec in (PLATT, "evidence"):
        model = calkit.calibrator(spec)
        model.fit(links.graph, scores, links.labels, calibration=calibration, pairs=links.pairs)
        probs = model.predict_proba(later or links.graph, scores, pairs=links.pairs)
        found.append(calkit.evaluate(links.labels, probs=probs, nodes=test))
    return [each["nll"] for each in found] + [found[0]["roc_auc"], found[2]["roc_auc"]]


def show(name: str, runs: list[list[float]]) -> float:
    before, platt, evidence, *ranking = np.mean(runs, axis=0)
    gain, least = 1 - evidence / platt, min(1 - run[2] / run[1] for run in runs)
    losses, areas = f"{before:.3f} | {platt:.3f} | {evidence:.3f}", " | ".join(f"{a:.3f}" for a in ranking)
    print(f"| {name} | {losses} | {gain:.0%} | {least:.0%} | {areas} |", flush=True)
    return gain


@app.command()
def quality(runs: int = 5, seed: int = 0) -> None:
    """A dot-product GCN on held-out edges. One model scores both kinds of negatives."""
    warnings.filterwarnings("ignore", ".*no better than chance")
    gains = defaultdict(list)
    for name in GRAPHS:
        graph, found = load_dataset(name).graph, defaultdict(list)
        for run in range(seed, seed + runs):
            easy, hard = (split_edges(graph, negatives, run) for negatives in ("random", "hard"))
            rows = easy.usual_split(run).calibration
            network = fit_links("gcn", easy.graph, easy.pairs[:, rows], easy.labels[rows], seed=run)
            for negatives, links in (("random", easy), ("hard", hard)):
                found[negatives].append(scores_of(links, network(links.graph, links.pairs)))
        for negatives, rows_of_runs in found.items():
            gains[negatives].append(show(f"{name}, {negatives}", rows_of_runs))
    print({negatives: f"{np.mean(each):.1%}" for negatives, each in gains.items()})


@app.command()
def signs(ratings: Path) -> None:
    """Whether a later rating is positive. The file has a header, then source, target, rating and time."""
    table = np.loadtxt(ratings, delimiter=",", skiprows=1)
    table = table[np.argsort(table[:, 3], kind="stable")]
    pairs = torch.from_numpy(np.unique(table[:, :2], return_inverse=True)[1].reshape(-1, 2).T.copy())
    labels, nodes, found = torch.from_numpy(table[:, 2] > 0).long(), int(pairs.max()) + 1, defaultdict(list)
    for cut in TIME_CUTS:
        ends = [int(len(labels) * (cut + more)) for more in (0, 0.1, 0.2)]
        split = Split(*torch.arange(len(labels)).tensor_split(ends)[:3])
        past, recent = (calkit.Graph(pairs[:, :end], nodes) for end in ends[:2])
        links = Links("signs", past, pairs, labels, 2, partition=split)
        scores = _reputation_scores(pairs, labels, split.train)
        found["the same graph"].append(scores_of(links, scores))
        found["the calibration edges added"].append(scores_of(links, scores, recent))
    for name, runs in found.items():
        show(f"signs, {name}", runs)


def _reputation_scores(pairs: Tensor, labels: Tensor, train: Tensor) -> Tensor:
    """Logistic regression on the other good and bad training ratings that each end gave and got."""
    from sklearn.linear_model import LogisticRegression

    columns, is_train = [], torch.isin(torch.arange(len(labels)), train)
    for sign in (0, 1):
        counted = (is_train & (labels == sign)).float()
        for side in (0, 1):
            counts = torch.bincount(pairs[side], counted, int(pairs.max()) + 1)
            columns += [counts[pairs[side]] - counted, counts[pairs[1 - side]]]
    inputs = torch.stack(columns, dim=1).log1p().numpy()
    return torch.from_numpy(LogisticRegression().fit(inputs[train], labels[train]).decision_function(inputs))


@app.command()
def speed(dataset: str, count: int = 1_000_000) -> None:
    """Half of the pairs are edges, which favour hubs, and half are random. CPU seconds."""
    edges, draws = undirected_edges(load_dataset(dataset).graph), torch.Generator().manual_seed(0)
    chosen = torch.randint(edges.nnz, (count // 2,), generator=draws)
    positives = torch.stack([edges.rows_of_entries()[chosen], edges.indices[chosen]])
    pairs = torch.cat([positives, torch.randint(edges.shape[0], positives.shape, generator=draws)], dim=1)
    results = []
    for name, side in (("calkit", calkit.ops.pair_paths), ("SciPy", in_scipy)):
        started = time.process_time()
        results.append(list(side(edges, pairs)))
        print(f"{name}: {time.process_time() - started:.2f} s", flush=True)
    assert_close(*results)


def in_scipy(edges: calkit.Csr, pairs: Tensor) -> list[np.ndarray]:
    """The same sums by sparse products, which start from the end that reaches fewer nodes in two steps."""
    from scipy.sparse import diags_array

    matrix, (first, second) = edges.to_scipy(), pairs.numpy()
    degree = matrix.sum(1)
    scale, reach = np.maximum(degree, 1) ** -0.5, matrix @ degree
    u, v = np.where(reach[first] <= reach[second], (first, second), (second, first))
    spread, own = (diags_array(scale) @ matrix @ diags_array(scale)).tocsr(), matrix[u, v]
    parts: list[Any] = []
    for start in range(0, len(u), SCIPY_PAIRS):
        left, right = (matrix[end[start : start + SCIPY_PAIRS]] for end in (u, v))
        both = left.multiply(right)
        parts.append([both.sum(1), both @ scale**2, (left @ spread).multiply(right).sum(1)])
    common, resource, walks = np.concatenate(parts, axis=1)
    # The walks along the own edge: u - v - b - v and u - a - u - v, of which u - v - u - v is both.
    near = matrix @ scale
    walks -= own * (scale[v] * near[v] + scale[u] * near[u] - scale[u] * scale[v])
    return [common, resource, walks, degree[pairs.numpy()] - own]


if __name__ == "__main__":
    app()
