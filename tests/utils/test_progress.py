"""Long work shows a bar on a terminal, and nowhere else."""

import pytest

import calkit
from calkit.utils.progress import hidden_progress
from calkit_plugins.evidence import weighing


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)


def test_a_file_gets_no_bar(capsys):
    assert list(calkit.progress([1, 2], "Counting")) == [1, 2] and capsys.readouterr() == ("", "")


@pytest.mark.usefixtures("terminal")
def test_only_a_long_pass_shows_a_bar_and_only_on_standard_error(toy, capsys, monkeypatch):
    def output():
        model = calkit.calibrator("evidence:sources=[neighbours]")
        model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration)
        model.predict_proba(toy.graph, toy.logits)
        return capsys.readouterr()

    assert output() == ("", "")
    monkeypatch.setattr(weighing, "_LONG_WORK", 1)
    out, err = output()
    assert not out and "Fitting evidence" in err and "Applying evidence" in err
    with hidden_progress():
        assert output() == ("", "")
