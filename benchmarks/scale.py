"""Set-up time, epoch time and the whole process's peak memory for one fit, with the floor of a GETS epoch.

python -m benchmarks.scale gets:preset=paper/reddit --dataset generated-reddit
"""

import statistics
import timeit
from itertools import pairwise
from typing import Any

import torch
import typer

import calkit
from benchmarks.harness import now, resident_megabytes
from benchmarks.inputs import Job, job


def _best_seconds(function: Any) -> float:
    return min(timeit.repeat(function, number=1, repeat=5))


def machine_rates() -> tuple[float, float]:
    """Operations a second of the faster dense product, torch's or ours, and bytes a second of a long read."""
    left, right, long = torch.randn(20_000, 512), torch.randn(512, 256), torch.ones(1 << 28)
    product = min(_best_seconds(lambda: left @ right), _best_seconds(lambda: calkit.ops.linear(left, right)))
    return 2 * left.numel() * 256 / product, long.nbytes / _best_seconds(long.sum)


def epoch_work(model: Any, data: Job) -> tuple[float, float]:
    """The operations and bytes that an epoch of a paper preset cannot avoid, on dense features."""
    graph, classes, width = data.graph, data.logits.shape[1], model.hidden
    inputs = graph.num_features + classes + model.structure_width
    # Each input is read by four experts. The product is made once forward and once backward.
    operations = 2 * 2 * graph.num_nodes * (inputs * 4 * width + (graph.num_features + classes) * 14)
    taught, judged = (int(graph.in_degree[rows].sum()) for rows in (data.split.calibration, data.split.train))
    gathered = (2 * taught + judged) * model.k * width
    # The states are written, their gradient is written and read, and the inputs are read in both directions.
    return operations, 4.0 * (
        gathered + graph.num_nodes * (3 * 7 * width + 2 * (inputs + graph.num_features))
    )


def main(spec: str, dataset: str = "generated-reddit", epochs: int = 8) -> None:
    data, model, stamps = job(dataset), calkit.calibrator(spec, max_epochs=epochs, patience=None), []
    model.regulariser = lambda *_: calkit.each_pass(lambda: stamps.append(now()))
    started = now()
    data.fit(model)
    seconds, epoch = (
        now() - started,
        statistics.median(later - earlier for earlier, later in pairwise(stamps)),
    )
    print(f"{spec} on {dataset}: set-up {seconds - epochs * epoch:.1f} s, epoch {epoch:.3f} s, ", end="")
    print(f"peak {resident_megabytes('VmHWM') / 1000:.2f} GB")
    if model.name == "gets" and model.released:
        (operations, moved), (rate, bandwidth) = epoch_work(model, data), machine_rates()
        floor = operations / rate + moved / bandwidth
        print(
            f"{operations / 1e9:.1f} GFLOP at {rate / 1e9:.0f} a second, and {moved / 1e9:.2f} GB at ", end=""
        )
        print(
            f"{bandwidth / 1e9:.0f}: the floor is {floor:.3f} s, and the epoch {epoch / floor:.1f} times that"
        )


if __name__ == "__main__":
    typer.run(main)
