"""What reports say about two classes, groups, mixtures, several datasets and a single evaluation."""

import csv
import io
import re

import numpy as np
import pytest
from rich.console import Console
from scipy import stats
from scipy.special import expit

import calkit
from calkit import report


def printed(printer, content):
    console = Console(file=io.StringIO(), width=80)
    printer(content, console)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def written(rows, folder):
    return {path.name: path.read_text("utf-8") for path in report.write_report({"rows": rows}, folder)}


@pytest.fixture
def rare():
    """Labels of which 1% are positive, and probabilities that are too high."""
    rng = np.random.default_rng(100)
    z = rng.normal(-5.5, 1.5, 20_000)
    return (rng.random(20_000) < expit(z)).astype(int), expit(z + 1)


def test_two_classes_lead_with_the_positive_one_in_every_format(row, rare, tmp_path):
    rows = [row(**calkit.evaluate(rare[0], probs=rare[1]), fit_seconds=0)]
    files = written(rows, tmp_path)
    assert printed(report.print_table, {"rows": rows})[1].startswith(
        "P(positive) ECE ROC AUC AP NLL accuracy"
    )
    assert "|  | P(positive) ECE (floor) | ROC AUC | AP |" in files["summary.md"]
    assert "     & P(positive) ECE (floor) & ROC AUC & AP &" in files["summary.tex"]
    assert re.findall('"col">([^<]*)', files["report.html"])[0] == "P(positive) ECE (floor)"
    header = next(csv.reader(io.StringIO(files["summary.csv"])))
    assert header[header.index("runs") + 1] == "ece_positive"


def test_a_rare_class_is_drawn_on_log_odds_axes(rare):
    labels, probs = rare
    weights = np.where(labels, 1.0, 3)
    (axes,) = report.reliability_diagram(probs, labels, weights=weights).axes
    assert (axes.get_xscale(), axes.get_xlabel()) == ("logit", "P(positive)")
    within = (probs >= 0.02) & (probs < 0.05)
    expected = [np.average(values[within], weights=weights[within]) for values in (probs, labels)]
    assert any(point == pytest.approx(expected) for point in axes.lines[-1].get_xydata().tolist())
    assert report.reliability_diagram(probs, np.arange(20_000) % 2).axes[0].get_xscale() == "linear"


@pytest.mark.parametrize("probs", [[0.0] * 9, [1.0] * 9, [0.3] * 9, np.linspace(0, 1, 9)])
@pytest.mark.parametrize("label", [0, 1])
def test_one_sided_data_can_be_drawn(probs, label):
    report.reliability_diagram(probs, [label] * 9).savefig(io.BytesIO(), format="svg")


def test_diagnostics_of_the_first_release_are_drawn_as_they_were():
    bins = {"count": [0] * 14 + [50], "probability": [0] * 14 + [49], "outcome": [0] * 14 + [40]}
    (axes,) = report.plot_reliability({"ts": [{"multilabel": False, "reliability": bins}]}).axes
    assert (axes.get_xlabel(), axes.lines[-1].get_xydata().tolist()) == ("confidence", [[0.98, 0.8]])


def test_the_verdict_has_ranks_wins_and_scipys_interval(row, tmp_path):
    table = {"uncalibrated": [1, 2, 4], "ts": [0.9, 1.5, 4], "evidence": [0.8, 1.6, 2]}
    rows = [
        row(dataset=dataset, calibrator=name, nll=nll, run=run, reads_known=name == "evidence", fit_seconds=0)
        for name, nlls in table.items()
        for dataset, nll in zip("abc", nlls, strict=True)
        for run in range(3)
    ]
    files = written(rows, tmp_path)
    low, high = stats.ttest_1samp([20, 20, 50], 0).confidence_interval()
    assert f"| evidence† | 1.33 | 2 of 3 | 30.0 [{low:.1f}, {high:.1f}] |" in files["summary.md"]
    assert "| ts | 1.83 | 1 of 3 |" in files["summary.md"]
    assert re.findall("<h2>(.*)</h2>", files["report.html"])[0] == "Verdict across datasets"
    assert "too few or differ too much" in files["report.html"]
    labels = re.findall(r"\\label\{(.*)\}", files["summary.tex"])
    assert len(set(labels)) == files["summary.tex"].count(r"\begin{table}")
    assert "tab:a-gcn" in labels
    assert files["summary.tex"].isascii()


@pytest.mark.parametrize(("moved", "images"), [(0.0, 2), (0.02, 5)])
def test_a_fit_that_stayed_at_ts_says_so_and_shows_no_gate(row, mixture, tmp_path, moved, images):
    gains = {"logits": 0.0123, "degree": -0.001}
    rows = [row(calibrator="gets", moved=moved, expert_gains=gains, diagnostics=mixture, fit_seconds=0)]
    files = written(rows, tmp_path)
    assert files["report.html"].count("<img") == images
    sentence = "Moved from TS: gets 2.00" if moved else "gets stayed at temperature scaling"
    assert all(sentence in files[name] for name in ("report.html", "summary.md", "summary.tex"))
    assert "| logits | 0.0123 | 1 of 1 |" in files["summary.md"]


def test_groups_are_averaged_over_runs(row, tmp_path):
    rows = [
        row(
            calibrator=name,
            run=run,
            fit_seconds=0,
            groups={"north": {"ece": ece + run / 50, "ece_floor": 0.01}},
        )
        for name, ece in (("uncalibrated", 0.2), ("ts", 0.02))
        for run in range(2)
    ]
    assert "| north | 21.00±1.41 (1.00) | 3.00±1.41 (1.00) |" in written(rows, tmp_path)["summary.md"]


def test_of_many_groups_the_terminal_shows_those_furthest_above_their_floor():
    groups = {name: {"ece": 0.5, "ece_floor": 0.5 - name / 1000} for name in range(100)}
    lines = printed(report.print_scores, {"ece": 0.1, "groups": groups})
    assert [int(line.split()[0]) for line in lines if " 50.00 (" in line] == list(range(99, 59, -1))


def test_one_evaluation_as_a_table_and_a_page(rare, tmp_path):
    labels, probs = rare
    scores = {"ece_positive": 0.1605, "ece_positive_floor": 0.0073, "nll": 0.04982}
    scores["groups"] = {"<i>west": dict(scores)}
    named = {"before": scores, "after": scores | {"intervals": {"nll": [0.04484, 0.0548]}}}
    lines = printed(report.print_comparison, named)
    assert lines[1] == "before floor after floor"
    assert lines[3:6] == [
        "P(positive) ECE 16.05% 0.73% 16.05% 0.73%",
        "NLL 0.04982 0.04982",
        "interval 0.04484 to 0.05480",
    ]
    assert "<i>west 16.05 (0.73) 16.05 (0.73)" in lines
    drawn = {"after": report.diagnostics(probs, labels)}
    path = report.write_scores_report(tmp_path / "one.html", named, diagnostics=drawn, notes=["It <b>helped"])
    html = path.read_text("utf-8")
    assert all(text in html for text in ("It &lt;b&gt;helped", "&lt;i&gt;west", "0.04484 to 0.05480"))
    assert html.count("<img") == 1
