"""The cross-validated check that `calkit fit` prints, and its report."""

from pathlib import Path
from typing import Any

from calkit import report
from calkit.calibration.calibrator import Calibrator
from calkit.calibration.cross_validation import HeldOut, hold_out
from calkit.calibration.examples import Examples
from calkit.calibration.verdict import judge
from calkit.io import Inputs

_OPTIONS = {"edges": "--edges", "features": "--features", "training nodes": "--train"}


def show_check(
    model: Calibrator, examples: Examples, data: Inputs, page: Path | None, decisions: dict[str, Any]
) -> None:
    """`decisions` has the results of a rule, if there is one, under its name."""
    held = hold_out(model, examples)
    check = judge(model, held, data.groups)
    scores = {name: check[name] | {"intervals": check["intervals"][name]} for name in ("before", "after")}
    scores["after"]["decisions"] = decisions
    notes = _notes(check, data.class_names)
    report.print_comparison(scores)
    print("", *notes, check["summary"], sep="\n")
    if page is not None:
        drawn = {name: _diagnostics(held, getattr(held, name)) for name in scores}
        report.write_scores_report(page, scores, diagnostics=drawn, notes=[check["summary"], *notes])
        print(f"Report: {page}")


def _notes(check: dict[str, Any], class_names: list[str]) -> list[str]:
    notes = [
        f"It changed {check['changed']:.1%} of the predictions.",
        f"It used: {', '.join(check['used'])}.",
    ]
    if check["lacked"]:
        notes.append(f"It lacked: {', '.join(f'{name} ({_OPTIONS[name]})' for name in check['lacked'])}.")
    if absent := [repr(class_names[number]) for number in check["absent_classes"]]:
        notes.append(f"No calibration node has {', '.join(absent)}, so those probabilities are unchecked.")
    return notes


def _diagnostics(held: HeldOut, logits: Any) -> dict[str, Any]:
    arguments = held.arguments(logits)
    return report.diagnostics(held.examples.task.probs(arguments.pop("logits")), **arguments)
