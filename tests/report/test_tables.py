import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from scipy.stats import ttest_rel

from calkit.report import print_scores, print_table, summarize, write_report


def printed(results, width=80, printer=print_table):
    console = Console(file=io.StringIO(), width=width)
    printer(results, console)
    return console.file.getvalue()


def nll_winners(**values):
    plain = {"dataset": "d", "classifier": "gcn", "loss": "nll"}
    rows = [
        plain | {"calibrator": name, "run": run, "nll": nll}
        for name, runs in values.items()
        for run, nll in enumerate(runs)
    ]
    return [record["calibrator"] for record in summarize({"rows": rows[::-1]}) if record["wins"] == "nll"]


@given(st.integers(3, 10), st.floats(0, 0.03), st.integers(0, 1000))
def test_a_winner_is_marked_exactly_when_scipys_paired_test_agrees(runs, lead, seed):
    rng = np.random.default_rng(seed)
    a = rng.random(runs) + 1
    b = a + lead + 0.01 * rng.standard_normal(runs)
    expected = ["a" if a.mean() < b.mean() else "b"] if ttest_rel(a, b).pvalue < 0.05 else []
    assert nll_winners(a=a, b=b) == expected


def test_no_winner_from_two_runs_from_rounding_or_from_beating_only_some():
    a = np.array([0.5, 0.6, 0.7])
    assert nll_winners(a=a, b=a + 0.1) == ["a"]
    assert nll_winners(a=a[:2], b=a[:2] + 0.1) == []
    assert nll_winners(a=a, b=a + 1e-8) == []
    assert nll_winners(a=a, b=a + 0.1, c=[0.9, 0.4, 1.9]) == []


def test_summary_has_the_mean_and_sample_deviation(row):
    (record,) = summarize({"rows": [row(run=run, nll=nll) for run, nll in enumerate([1, 2, 6])]})
    assert (record["runs"], record["nll"], record["nll_std"]) == (3, 3, pytest.approx(7**0.5))


def test_the_essential_scores_fit_80_columns_uncut(row):
    spec = "gets:experts=logits+features,k=1,max_epochs=10"
    rows = [row(run=run, calibrator=name) for run in range(3) for name in ("uncalibrated", spec)]
    rows += [row(run=run, nll=0.4, ece=0.02, ece_degree=0.03) for run in range(3)]
    text = printed({"rows": rows})
    assert max(map(len, text.splitlines())) <= 80
    (line,) = (line for line in text.splitlines() if line.startswith("ts  "))
    assert line.split() == ["ts", "84.4±0.0", "0.400±0.000*", "2.00±0.00*(1.57)", "3.00±0.00*(1.83)", "0.0"]
    assert f"[1] {spec}" in text
    assert "…" not in text
    assert "ts has the lowest NLL, 0.400 against 0.503 without calibration, and a paired test" in " ".join(
        text.split()
    )


def test_losses_and_shifts_stand_side_by_side(row):
    shifts = ["degree", "none", *(f"edges=0.{tenths}" for tenths in range(1, 7))]
    rows = [
        row(loss=loss, calibrator=name, shift=shift, nll=index + 1)
        for loss in ("nll", "focal")
        for name in ("uncalibrated", "ts")
        for index, shift in enumerate(shifts)
    ]
    lines = [" ".join(line.split()) for line in printed({"rows": rows}).splitlines()]
    assert any(line.startswith("in distribution degree edges=0.1") for line in lines)
    assert any(line.startswith("focal + ts 2.000 1.000 3.000") for line in lines)
    assert any(line.startswith("focal + ts") and line.endswith("8.000") for line in lines)


def test_generated_graphs_missing_runs_and_failures_are_named(row):
    rows = [row(generated=True, run=run) for run in range(3)] + [row(generated=True, calibrator="vs")]
    failures = [{"dataset": "cora", "calibrator": "vs", "run": run, "error": "[red]boom"} for run in (1, 2)]
    text = printed({"rows": rows, "failures": failures})
    for expected in ("cora (generated), gcn, 3 runs", "vs (1 run)", "cora, vs (runs 1, 2): [red]boom"):
        assert expected in text


def test_multilabel_rows_show_average_precision(row):
    text = printed({"rows": [row(map=0.273, ece_degree=None)]})
    assert "mAP" in text
    assert "27.3" in text


def test_one_evaluation_shows_each_error_beside_its_floor():
    text = printed({"nll": 0.5, "ece": 0.031, "ece_floor": 0.015}, printer=print_scores)
    assert [line.split() for line in text.splitlines()[2:]] == [
        ["NLL", "0.5000", "nll"],
        ["ECE", "3.10%", "1.50%", "ece"],
    ]


def test_names_stay_text_in_every_format(row, tmp_path):
    name = r"=1+1|<b>\input{x}_[/]%"
    results = {
        "rows": [row(dataset=name, calibrator=name)],
        "failures": [{"error": name}],
        "settings": {"x": name},
    }
    write_report(results, tmp_path)
    read = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()}
    for table in ("summary.csv", "runs.csv"):
        (record,) = csv.DictReader(io.StringIO(read[table]))
        assert (record["calibrator"], float(record["nll"])) == (f"'{name}", 0.503)
    assert r"| =1+1\|\<b\>\\input{x}\_\[/\]% | 84.4 | 0.503 | 18.31 (1.57) |" in read["summary.md"]
    assert r"\textless{}b\textgreater{}\textbackslash{}input\{x\}\_{[}/]\% & 84.4 &" in read["summary.tex"]
    assert "<b>" not in read["report.html"]
    assert "&lt;b&gt;" in read["report.html"]
    assert name in printed(results, width=200)


def test_the_page_repeats_each_warning_once(row, tmp_path):
    rows = [
        row(run=run, calibrator=name, warnings=["a <guess>"]) for run in range(3) for name in ("ts", "vs")
    ]
    write_report({"rows": rows}, tmp_path)
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("ts, vs: a &lt;guess&gt;") == 1


def test_a_run_in_which_everything_failed_still_has_a_report(tmp_path):
    write_report({"rows": [], "failures": [{"dataset": "cora", "error": "out of memory"}]}, tmp_path)
    assert "cora: out of memory" in (tmp_path / "report.html").read_text(encoding="utf-8")
