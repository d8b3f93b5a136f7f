"""The table of docs/types.md: test NLL on ACM and Freebase, after a `to_hetero` GraphSAGE.

python -m benchmarks.typed_graphs FOLDER

FOLDER has acm_typed and freebase_typed, with the files of the HeCo repository (Wang et al. 2021).
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
import typer
from torch import Tensor
from torch.nn.functional import pad

import calkit
from benchmarks.decisions import table
from calkit.data import Split, random_split

# The scored type, and the type at the other end of each edge file.
GRAPHS = {
    "acm": ("paper", {"pa": "author", "ps": "subject"}),
    "freebase": ("movie", {"ma": "actor", "md": "director", "mw": "writer"}),
}
OTHERS = ("cagcn", "gats", "gets", "correct_smooth")
WIDTH, EPOCHS = 32, 100


def load(folder: Path, name: str) -> Any:
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected

    (scored, files), folder, data = GRAPHS[name], folder / f"{name}_typed", HeteroData()
    data[scored].y = torch.from_numpy(np.load(folder / "labels.npy")).long()
    data[scored].num_nodes = len(data[scored].y)
    for file in folder.glob("*_feat.npz"):
        data[scored].x = torch.from_numpy(scipy.sparse.load_npz(file).toarray()).float()
    for file, other in files.items():
        edges = torch.from_numpy(np.loadtxt(folder / f"{file}.txt", dtype=np.int64).T)
        data[scored, "has", other].edge_index, data[other].num_nodes = edges, int(edges[1].max()) + 1
    return ToUndirected()(data)


class Model(torch.nn.Module):
    """Two layers of GraphSAGE for each relation, on projected features or else on learnt embeddings."""

    def __init__(self, data: Any, scored: str) -> None:
        from torch_geometric.nn import GraphSAGE, to_hetero

        super().__init__()
        self.data, self.scored, own = data, scored, data[scored]
        self.features = calkit.Csr.from_dense(own.x) if "x" in own else None
        rows = {
            name: store.x.shape[1] if "x" in store else store.num_nodes for name, store in data.node_items()
        }
        self.tables = torch.nn.ParameterDict({name: 0.01 * torch.randn(n, WIDTH) for name, n in rows.items()})
        self.layers = to_hetero(
            GraphSAGE(WIDTH, WIDTH, 2, int(own.y.max()) + 1, dropout=0.5), data.metadata()
        )

    def forward(self) -> Tensor:
        states = dict(self.tables.items())
        if self.features is not None:
            states[self.scored] = self.features @ states[self.scored]
        return self.layers(states, self.data.edge_index_dict)[self.scored]


def logits_of(data: Any, scored: str, split: Split, seed: int) -> Tensor:
    """From the epoch with the best accuracy on the calibration nodes."""
    torch.manual_seed(seed)
    model, labels, best = Model(data, scored), data[scored].y, (0.0, torch.empty(0))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(EPOCHS):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model.train()()[split.train], labels[split.train]).backward()
        optimiser.step()
        with torch.no_grad():
            logits = model.eval()()
        accuracy = float((logits.argmax(1) == labels)[split.calibration].float().mean())
        best = max(best, (accuracy, logits), key=lambda pair: pair[0])
    return best[1]


def methods(data: Any, scored: str) -> Iterator[tuple[str, str, calkit.Graph]]:
    """A row's name, the calibrator, and the graph that it is given."""
    graph = calkit.Graph.from_pyg(data, node_type=scored)
    for spec in ("ts", *OTHERS):
        yield f"`{spec}`", spec, graph
    whole = graph.merged()
    yield "`evidence`, merged graph", "evidence", calkit.Graph(whole.edge_index, features=whole.features)
    halves = [matrix.to_scipy() for key, matrix in graph.types.relations.items() if key[2] == scored]
    paths = calkit.Graph.from_scipy(sum(half @ half.T for half in halves), graph.features, weights=False)
    yield "`evidence`, meta-path graph", "evidence", paths
    yield "`evidence`", "evidence", graph


def nll_of(spec: str, graph: calkit.Graph, logits: Tensor, labels: Tensor, split: Split) -> float:
    """In a graph that was merged by hand, the other nodes have logits of 0 and no labels."""
    more = graph.num_nodes - len(labels)
    logits, labels = pad(logits, (0, 0, 0, more)), pad(labels, (0, more), value=-1)
    model = calkit.calibrator(spec).fit(
        graph, logits, labels, calibration=split.calibration, train=split.train
    )
    return calkit.evaluate(labels, probs=model.predict_proba(graph, logits), nodes=split.test)["nll"]


def main(folder: Path, runs: int = 5, seed: int = 0) -> None:
    found: dict[str, list[float]] = {}
    for name, (scored, _) in GRAPHS.items():
        data = load(folder, name)
        labels, rows = data[scored].y, list(methods(data, scored))
        splits = {run: random_split(labels, run) for run in range(seed, seed + runs)}
        jobs = [(logits_of(data, scored, split, run), labels, split) for run, split in splits.items()]
        for row, spec, graph in rows:
            found.setdefault(row, []).append(float(np.mean([nll_of(spec, graph, *job) for job in jobs])))
    gains = {row: 1 - np.divide(each, found["`ts`"]) for row, each in found.items()}
    cells = {row: [*map("{:.3f}".format, found[row]), f"{gains[row].mean():.1%}"] for row in found}
    table("Calibrator", ["ACM", "Freebase", "mean gain over `ts`"], cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    typer.run(main)
