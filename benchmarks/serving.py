"""The table of docs/serving.md: a pass of `evidence`, its memory, and one new node.

python -m benchmarks.serving [--threads 2] [--rounds 3]

With --cpu-time, one thread's processor time is measured, which suits a machine that others use too.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import typer
from torch import Tensor

import calkit
from benchmarks.harness import with_peak_memory
from benchmarks.inputs import Job, job, with_gcn_logits

GRAPHS = ["pubmed", "generated-arxiv", "300,000 nodes"]
STEPS, ALPHA = 50, 0.8  # in each of the two phases of Correct and Smooth
NEW_NODES = 200


def correct_and_smooth(matrix: Tensor, logits: Tensor, known: Tensor) -> Tensor:
    """On torch's CSR product, with the matrix made beforehand."""

    def spread(start: Tensor, lowest: float) -> Tensor:
        values, restart = start, (1 - ALPHA) * start
        for _ in range(STEPS):
            values = torch.addmm(restart, matrix, values, alpha=ALPHA).clamp_(lowest, 1)
        return values

    probs, seen = logits.softmax(1), (known >= 0)[:, None]
    labels = torch.eye(logits.shape[1])[known]
    return spread(torch.where(seen, labels, probs + spread((labels - probs) * seen, -1)), 0)


@dataclass
class Trial:
    data: Job
    path: Path  # of the fitted calibrator
    clock: Callable[[], float]

    @property
    def known(self) -> Tensor:
        return self.data.labels.index_fill(0, self.data.split.test, -1)

    def seconds(self, work: Callable[[], Any]) -> float:
        started = self.clock()
        work()
        return self.clock() - started

    def cold_pass(self) -> Callable[[], Tensor]:
        """Neither the calibrator nor the graph has anything cached."""
        model, graph = calkit.load(self.path), self.data.fresh_graph()
        return partial(model.predict_proba, graph, self.data.logits, known=self.known)

    def passes(self, rounds: int) -> tuple[float, float]:
        """The median seconds of `evidence` and of Correct and Smooth, which take turns."""
        ours = self.data.graph.normalized
        matrix = torch.sparse_csr_tensor(ours.offsets.int(), ours.indices, ours.entry_values(), ours.shape)
        peer = partial(correct_and_smooth, matrix, self.data.logits, self.known)
        times = [(self.seconds(self.cold_pass()), self.seconds(peer)) for _ in range(rounds)]
        return tuple(map(statistics.median, zip(*times, strict=True)))

    def new_nodes(self, whole: Tensor) -> tuple[float, float]:
        """Some test nodes leave the graph, and come back singly: the median seconds, and the mean gap."""
        graph, logits, test = self.data.graph, self.data.logits, self.data.split.test
        new = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:NEW_NODES]]
        stays = torch.ones(graph.num_nodes, dtype=torch.bool).index_fill_(0, new, False)
        number, edges = stays.cumsum(0) - 1, graph.edge_index
        rest = calkit.Graph(number[edges[:, stays[edges].all(0)]], features=self.data.dense_features[stays])
        scorer = calkit.load(self.path).prepare(rest, logits[stays], known=self.known[stays])
        times, gaps, offsets = [], [], graph.adjacency.offsets
        for node in new.tolist():
            sources = graph.adjacency.indices[offsets[node] : offsets[node + 1]]
            given = {
                "features": self.data.dense_features[[node]],
                "neighbours": [number[sources[stays[sources]]].tolist()],
            }
            request = partial(scorer.predict_new, logits[[node]], **given)
            times.append(self.seconds(request))
            gaps.append(float((request()[0] - whole[node]).abs().sum() / 2))
        return statistics.median(times), statistics.mean(gaps)


def column(name: str, rounds: int, clock: Callable[[], float]) -> list[str]:
    data = with_gcn_logits(name) if name in calkit.PAPER_DATASETS else job(name)
    with TemporaryDirectory() as folder:
        trial = Trial(data, Path(folder, "evidence.safetensors"), clock)
        data.fit(calkit.calibrator("evidence")).save(trial.path)
        first, megabytes = with_peak_memory(trial.cold_pass(), "cpu")
        (ours, peer), (new, gap) = trial.passes(rounds), trial.new_nodes(first.result)
    memory = f"{megabytes:.0f} MB, {megabytes * 1e6 / data.logits.nbytes:.1f}x the logits"
    return [
        name,
        f"{ours:.2f} s",
        f"{peer / ours:.1f}x",
        memory,
        f"{new * 1e3:.2f} ms",
        f"{ours / new:,.0f}x",
        f"{gap:.4f}",
    ]


def main(graph: list[str] = GRAPHS, threads: int = 2, rounds: int = 3, cpu_time: bool = False) -> None:
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(1 if cpu_time else threads)
    columns = [column(name, rounds, time.process_time if cpu_time else time.perf_counter) for name in graph]
    rows = [
        "",
        "a pass",
        "against Correct and Smooth",
        "its memory",
        "a new node",
        "against the pass",
        "its gap",
    ]
    for cells in zip(rows, *columns, strict=True):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
