import base64
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve

import calkit
from calkit import report
from calkit.metrics.diagnostics import DRAWN_EDGES, DRAWN_NODES
from calkit.report import page


def points(axes):
    dotted = np.concatenate([line.get_xydata() for line in axes.lines if line.get_marker() == "o"])
    return np.array(sorted(dotted[np.isfinite(dotted[:, 0])].tolist()))


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_reliability_diagram_draws_scikit_learns_curve(toy, multilabel):
    probs, labels = toy.logits.softmax(1), torch.eye(4)[toy.labels] if multilabel else toy.labels
    pairs = (labels.ravel(), probs.ravel()) if multilabel else (probs.argmax(1) == labels, probs.amax(1))
    frequency, probability = calibration_curve(*pairs, n_bins=15)
    (axes,) = report.reliability_diagram(probs, labels, multilabel=multilabel).axes
    np.testing.assert_allclose(points(axes), np.stack([probability, frequency], 1), atol=1e-4)


@pytest.mark.parametrize(("probs", "sign"), [([0.75, 0.25, 0], 1), ([0.75, 0.25], -1)])
def test_the_degree_plot_shows_where_a_model_is_wrong(probs, sign):
    """With two classes it is of P(positive), and otherwise of the confidence."""
    graph = calkit.Graph([list(range(10)), list(range(10, 20))], num_nodes=20)
    found = report.diagnostics([probs] * 20, [0] * 10 + [1] * 10, graph=graph)
    (axes,) = report.plot_degree({"ts": [found, found]}).axes
    assert axes.lines[-1].get_ydata().tolist() == pytest.approx([25 * sign] * 5 + [-75 * sign] * 5)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1.0"] * 5 + ["2.0"] * 5


def test_expert_plots_follow_the_gate_weights(mixture):
    mixture = json.loads(json.dumps(mixture, allow_nan=False))
    (bars,) = report.plot_expert_selection(mixture).axes
    assert [bar.get_width() for bar in bars.patches] == [50, 50, 0, 0, 0, 100]
    (history,) = report.plot_gate_weights(mixture).axes
    assert history.lines[2].get_xydata()[-1].tolist() == [1000, 1]
    (drawing,) = report.plot_expert_graph(mixture).axes
    assert [len(line.get_xdata()) for line in drawing.lines[1:]] == [150, 150, 0]


@pytest.mark.parametrize(("n", "edges"), [(3, 0), (2000, 0), (5000, 20_000), (300, 30_000)])
def test_the_drawing_of_any_graph_is_small_and_has_only_its_edges(n, edges):
    graph = calkit.Graph(np.random.default_rng(100).integers(n, size=(2, edges)), n, undirected=True)
    # With an expert per node, the colours tell which nodes were drawn.
    details = {"expert_indices": torch.arange(n)[:, None], "expert_weights": torch.ones(n, 1)}
    found = report.diagnostics(np.ones(n), np.ones(n), None, graph, details=details, expert_names=["e"] * n)
    nodes, ends = np.array(found["experts"]["graph"]["expert"]), found["experts"]["graph"]["edges"]
    assert 0 < len(nodes) <= DRAWN_NODES
    assert len(ends[0]) <= DRAWN_EDGES
    among = graph.adjacency.to_scipy()[nodes][:, nodes].toarray()
    assert set(zip(*ends, strict=True)) == set(zip(*np.tril(among, -1).nonzero(), strict=True))


def test_a_plot_says_what_its_diagnostics_lack(toy):
    found = report.diagnostics(toy.logits.softmax(1), toy.labels)
    with pytest.raises(calkit.InputError, match="with a graph"):
        report.plot_degree({"ts": found})
    with pytest.raises(calkit.InputError, match="expert_names"):
        report.plot_gate_weights(found)


def test_costs_are_medians_and_learning_curves_are_means_over_runs(row):
    rows = [row(run=run, fit_seconds=2**run, peak_memory_mb=10 * run + 10) for run in range(3)]
    assert [axes.lines[-1].get_xdata()[0] for axes in report.plot_costs({"rows": rows}).axes] == [2, 20]
    curves = [
        {"loss": "nll", "epoch": [1, 2], "nll": [3, 2]},
        {"loss": "nll", "epoch": [1, 2, 3], "nll": [5, 4, 3]},
    ]
    (axes,) = report.plot_learning_curves(curves).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 4], [2, 3]]


def written_page(results, folder):
    report.write_report(results, folder)
    html = (folder / "report.html").read_text(encoding="utf-8")
    images = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall('base64,([^"]+)', html)]
    return html, [" ".join(image.itertext()) for image in images]


def test_the_page_holds_every_figure_and_loads_nothing(row, mixture, tmp_path):
    rows = [row(shift=shift, calibrator="_gets", diagnostics=mixture) for shift in ("none", "degree")]
    before = matplotlib.rcParams.copy()
    html, images = written_page(
        {"rows": rows, "curves": [row(epoch=[1], nll=[1], ece=[1], accuracy=[1])]}, tmp_path
    )
    expected = ["in distribution", "_gets", "First choice, and", "$x_$", "logits #2", "epoch", "Time to fit"]
    assert all(text in image for text, image in zip(expected, images, strict=True))
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="([^"]*)', html))
    assert not re.search(r"<script|@import|url\(", html)
    assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_large_sweep_keeps_all_tables_but_limits_its_figures(row, mixture, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PLOTTED_SETTINGS", 1)
    monkeypatch.setattr(page, "PLOTTED_METHODS", 2)
    found = {key: mixture[key] for key in ("multilabel", "reliability")}
    rows = [
        row(dataset=dataset, calibrator=f"method{i}", nll=9 - i, diagnostics=found, fit_seconds=0)
        for dataset in "abc"
        for i in range(4)
    ]
    html, (image,) = written_page({"rows": rows}, tmp_path)
    assert re.findall(r"method\d", image) == ["method0", "method3"]
    assert html.count('<th scope="row">method1</th>') == 3


@pytest.mark.slow
def test_plotting_never_imports_pyplot():
    code = "import sys, calkit; calkit.report.reliability_diagram([0.9], [1]); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "matplotlib.figure" in modules
    assert "matplotlib.pyplot" not in modules
