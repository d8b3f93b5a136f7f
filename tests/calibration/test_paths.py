import numpy as np
import pytest

import calkit

# The system refuses to look at it, as it does at a path in a folder that is closed to the user.
UNREACHABLE = "a" * 300 + ".npy"


@pytest.fixture
def model(toy):
    return calkit.calibrator("ts").fit(None, toy.logits, toy.labels, calibration=toy.calibration)


def test_a_private_file_stays_private_when_it_is_replaced(model, tmp_path):
    (path := tmp_path / "model").touch(0o600)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert calkit.load(path).temperature == model.temperature


@pytest.mark.parametrize("position", [0, 2, 4])
def test_an_unreachable_path_is_bad_input(model, toy, cli, tmp_path, monkeypatch, position):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    np.save("logits.npy", toy.logits)
    arguments = ["model", "--logits", "logits.npy", "--out", "out.npy"]
    arguments[position] = UNREACHABLE
    result = cli("apply", *arguments)
    assert result.status == 2 and UNREACHABLE in result.err
