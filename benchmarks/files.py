"""`calkit apply` as a whole process, and reading a long edge list."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import calkit
from benchmarks.harness import Case, Contest, assert_close
from benchmarks.inputs import job

LINES, NODES = 10_000_000, 1_000_000


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def apply(spec: str, suffix: str, features: bool) -> Contest:
    cora, folder = job("cora"), Path(_scratch().name)
    graph = cora.graph if features else cora.graph.with_features(None)
    model = calkit.calibrator(spec)
    model.fit(graph, cora.logits, cora.labels, calibration=cora.split.calibration, train=cora.split.train)
    model.save(folder / "model.safetensors")
    arrays = {
        "logits": cora.logits,
        "edges": graph.edge_index.T,
        "known": cora.labels.index_fill(0, cora.split.test, -1),
    }
    arrays |= {"features": cora.dense_features} if features else {}
    command = [
        sys.executable,
        "-m",
        "calkit",
        "apply",
        "model.safetensors",
        "--quiet",
        "--out",
        f"out{suffix}",
    ]
    for role, values in arrays.items():
        save = np.save if suffix == ".npy" else partial(np.savetxt, fmt="%.8g", delimiter=",")
        save(folder / (role + suffix), values.numpy())
        command += [f"--{role}", role + suffix]

    def agree(*_: object) -> None:
        written = calkit.io.load_inputs(probs=folder / f"out{suffix}").probs
        assert_close(written, model.predict_proba(graph, cora.logits))

    run = partial(subprocess.run, cwd=folder, check=True)
    return Contest(
        partial(run, command), {"import torch": partial(run, [sys.executable, "-c", "import torch"])}, agree
    )


def edge_list(separator: str, prefix: str) -> Contest:
    import pandas as pd
    from torch_geometric.utils import add_remaining_self_loops, to_undirected

    path = Path(_scratch().name, "edges.txt")
    ids = np.array([f"{prefix}{node}" for node in range(NODES)], object)
    ends = ids[np.random.default_rng(0).integers(NODES, size=(LINES, 2))]
    path.write_text("".join(f"{source}{separator}{target}\n" for source, target in ends))

    def with_pandas() -> torch.Tensor:
        table = pd.read_csv(path, sep=separator, header=None, engine="pyarrow")
        nodes, _ = pd.factorize(pd.concat([table[0], table[1]]), sort=True)
        return add_remaining_self_loops(to_undirected(torch.from_numpy(nodes).view(2, -1)))[0]

    def agree(graph: calkit.Graph, edge_index: torch.Tensor) -> None:
        assert torch.equal(graph.in_degree, edge_index[1].bincount())

    return Contest(lambda: calkit.io.load_inputs(edges=path).graph, {"pandas and PyG": with_pandas}, agree)


def cases():
    for spec, suffix, features in [
        ("evidence", ".npy", True),
        ("gets", ".npy", True),
        ("evidence", ".csv", False),
        ("evidence", ".csv", True),
    ]:
        data = f"cora, {spec}, {suffix} {'with' if features else 'without'} features"
        yield Case(
            "calkit apply, whole process", data, partial(apply, spec, suffix, features), extra_seconds=0.5
        )
    for data, separator, prefix in [("CSV", ",", ""), ("spaces", " ", ""), ("CSV, ids of text", ",", "u")]:
        yield Case(
            "From 10 million lines to a Graph", data, partial(edge_list, separator, prefix), size="large"
        )
