"""Weighted and typed graphs through the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import calkit
from calkit.shifts.perturb import remove_edges

SAVED = Path(__file__).parent.parent / "saved"
NODES = ("--logits", "nodes.npz", "--features", "nodes.npz")
EDGES = ("--edges", "writes.csv::relation=writes", "--edges", "prints.csv::relation=prints")


@pytest.fixture(autouse=True)
def files(papers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {
        name: getattr(papers, name) for name in ("logits", "features", "labels", "train", "calibration")
    }
    np.savez("nodes.npz", **{name: array.numpy() for name, array in arrays.items()})
    for (source, name, target), edges in papers.edges.items():
        np.savetxt(f"{name}.csv", edges.T.numpy(), "%d", ",", header=f"{source},{target}", comments="")


def test_fit_and_apply_give_what_python_gives(cli, papers):
    split = ("--labels", "nodes.npz", "--train", "nodes.npz", "--calibration", "nodes.npz")
    fit = cli("fit", *NODES, *EDGES, *split, "--node-type", "paper", "--embed-labels", "--out", "model")
    assert fit.status == 0 and "types" in fit.out
    assert cli("apply", "model", *NODES, *EDGES, "--out", "out.npy").status == 0
    nodes = {"calibration": papers.calibration, "train": papers.train}
    model = calkit.calibrator("evidence").fit(papers.graph, papers.logits, papers.labels, **nodes)
    # The files do not show the author who has no paper.
    np.testing.assert_allclose(
        np.load("out.npy"), model.predict_proba(papers.graph, papers.logits), atol=2e-3
    )
    assert (
        "'prints'"
        in cli("apply", "model", *NODES, *EDGES[:2], "--known", "nodes.npz", "--out", "out.npy").err
    )
    assert cli("apply", "model", *NODES, *EDGES, "--out", "prints.csv").status == 2


def test_an_earlier_calibrator_ignores_weights_and_relations(cli):
    data = {name: tensor.numpy() for name, tensor in load_file(SAVED / "inputs.tensors").items()}
    np.savez("nodes.npz", logits=data["logits"], features=data["features"])
    table = np.vstack([data["edges"], np.arange(data["edges"].shape[1]) % [[5], [2]] - 1]).T
    np.savetxt("edges.csv", table, "%d", ",", header="source,target,weight,relation", comments="")
    cli(
        "apply",
        SAVED / "evidence.safetensors",
        *NODES,
        "--edges",
        "edges.csv",
        "--directed",
        "--out",
        "out.npy",
    )
    np.testing.assert_allclose(np.load("out.npy"), np.load(SAVED / "evidence.npy"), atol=1e-4)


@pytest.mark.slow
def test_run_trains_on_a_typed_graph_and_shifts_it(cli):
    options = (
        "--runs",
        1,
        "--epochs",
        30,
        "-c",
        "evidence",
        "--shift",
        "edges:strength=0.3",
        "--rule",
        "sets",
    )
    result = cli("run", *EDGES, "--labels", "nodes.npz", "--node-type", "paper", *options, "--out", "out")
    assert result.status == 0 and not json.loads(Path("out/results.json").read_text())["failures"]
    assert "author (79)" in Path("out/report.html").read_text()


def test_a_dataset_file_has_weights_unless_the_protocol_is_the_papers():
    matrix = {"adj_data": [1.0, 4], "adj_indices": [1, 2], "adj_indptr": [0, 1, 2, 2], "adj_shape": [3, 3]}
    np.savez("mine.npz", labels=[0, 1, 0], **matrix)
    expected = calkit.Graph([[0, 1], [1, 2]], weights=[1, 4], undirected=True)
    assert calkit.data.load_dataset("mine.npz").graph.fingerprint == expected.fingerprint
    assert calkit.data.load_dataset("mine.npz", "paper").graph.weights is None


def test_removing_edges_keeps_weights_and_types(papers):
    damaged = remove_edges(papers.graph, 0.5, 0)
    for key, matrix in papers.graph.types.relations.items():
        assert 0.4 < damaged.types.relations[key].nnz / matrix.nnz < 0.6
    graph = calkit.Graph(papers.edge_index, weights=torch.arange(papers.edge_index.shape[1]) + 1)
    damaged = remove_edges(graph, 0.5, 0)
    kept = damaged.adjacency.to_dense() * damaged.usual_weight
    torch.testing.assert_close(kept, graph.adjacency.to_dense() * (kept > 0))
