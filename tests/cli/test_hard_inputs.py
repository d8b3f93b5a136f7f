"""Inputs that break other libraries, for every command that reads them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import calkit

READS = {
    "fit": ("logits", "labels", "calibration", "train", "edges", "features"),
    "apply": ("logits", "train", "edges", "features"),
    "evaluate": ("logits", "labels", "nodes", "edges"),
    "run": ("logits", "labels", "calibration", "train", "test", "edges", "features"),
}
OTHERS = {
    "fit": ["-c", "ts", "--out", "out.safetensors"],
    "apply": ["model.safetensors", "--out", "out.npy"],
    "evaluate": ["--json"],
    "run": ["-c", "ts", "--runs", "1", "--out", "out"],
}


@pytest.fixture
def arrays(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calkit.calibrator("ts").fit(None, toy.logits, toy.labels, calibration=toy.calibration).save(
        "model.safetensors"
    )
    return {name: value.numpy() for name, value in vars(toy).items() if name != "graph"} | {
        "edges": toy.edge_index.T.numpy(),
        "nodes": toy.test.numpy(),
    }


def options(arrays, roles, suffix=".npy"):
    for role in roles:
        if suffix == ".npy":
            np.save(role, arrays[role])
        else:
            np.savetxt(role + suffix, arrays[role], "%.9g", ",")
    return [part for role in roles for part in (f"--{role}", role + suffix)]


def spoilt(values, place, value):
    values = values.astype(np.result_type(values, type(value)))
    values[place] = value
    return values


BAD = {
    "nan": ("logits", lambda z: spoilt(z, ([211, 250], 1), np.nan), r"\b211\b"),
    "infinity": ("features", lambda x: spoilt(x, ([211, 250], 1), np.inf), r"\b211\b"),
    "missing label": ("labels", lambda y: spoilt(y, [77, 177], -1), "77 has no label"),
    "ignore_index": ("labels", lambda y: spoilt(y, [77, 177], -100), "77 has no label"),
    "empty cell": ("labels", lambda y: spoilt(y, [77, 177], np.nan), "77 has no label"),
    "short labels": ("labels", lambda y: y[:-1], "299.*300"),
    "edge to node N": ("edges", lambda e: spoilt(e, (5, 1), 300), "node 300 .* 300 nodes"),
    "huge id": ("edges", lambda e: spoilt(e, (5, 1), 10**12), "1000000000000"),
    "short mask": ("train", lambda _: np.arange(299) < 60, "299.*300"),
    "overlap": ("calibration", lambda _: np.arange(53, 160), "overlap in 7 nodes"),
}
CASES = [(command, fault) for command, roles in READS.items() for fault in BAD if BAD[fault][0] in roles]


@pytest.mark.parametrize("suffix", [".npy", ".csv"])
@pytest.mark.parametrize(("command", "fault"), CASES)
def test_bad_input_is_named_and_nothing_is_written(cli, arrays, command, fault, suffix):
    role, spoil, cause = BAD[fault]
    arrays[role] = spoil(arrays[role])
    result = cli(command, *options(arrays, READS[command], suffix), *OTHERS[command])
    assert result.status == 2
    assert re.fullmatch(f"Error: .*{cause}.*\n", result.err)
    assert not list(Path().glob("out*"))


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", READS)
def test_the_caller_says_whether_values_are_logits(cli, arrays, command):
    arrays["probs"] = arrays["logits"]
    refused = cli(command, *options(arrays, ("probs", *READS[command][1:])), *OTHERS[command])
    assert (refused.status, "--logits" in refused.err) == (2, True)
    arrays["logits"] = torch.from_numpy(arrays["logits"]).softmax(1).numpy()
    warned = cli(command, *options(arrays, READS[command]), *OTHERS[command])
    assert (warned.status, "--probs" in warned.err) == (0, True)
    assert len(set(warned.err.splitlines())) == len(warned.err.splitlines())


@pytest.mark.parametrize("command", READS)
def test_a_pickled_object_is_refused(cli, arrays, toy, command):
    torch.save(toy, "object.pt")
    result = cli(command, "--logits", "object.pt", *options(arrays, READS[command][1:]), *OTHERS[command])
    assert (result.status, "torch.save(" in result.err) == (2, True)


@pytest.mark.parametrize("suffix", [".npy", ".csv"])
@pytest.mark.parametrize(
    ("role", "values", "labels", "expected"),
    [
        ("probs", [[0.95, 0.05, 0], [1, 0, 0]], [0, 1], 0.475),
        ("logits", [[0.9, 0.1, 0.2], [0.8, 0.3, 0.1]], [[0.0], [0.0]], 0.5053),
        ("logits", [[np.log(3)], [0.0]], [1, 0], 0.375),
    ],
)
def test_known_scores(cli, arrays, suffix, role, values, labels, expected):
    given = {role: np.array(values), "labels": np.array(labels)}
    scores = json.loads(cli("evaluate", *options(given, given, suffix), "--json").out)
    assert scores["ece_width"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_every_calibrator_takes_narrow_floats_and_a_float_column_with_gaps(cli, arrays, toy, spec):
    arrays["logits"] = arrays["logits"].astype(np.float16)
    arrays["labels"] = arrays["known"] = spoilt(arrays["labels"], slice(160, None), np.nan)[:, None]
    assert cli("fit", *options(arrays, READS["fit"]), "-c", spec, "--out", "model.safetensors").status == 0
    assert cli("apply", *options(arrays, (*READS["apply"], "known")), *OTHERS["apply"]).status == 0
    logits = toy.logits.half().float()
    model = calkit.calibrator(spec).fit(
        toy.graph, logits, toy.labels, calibration=toy.calibration, train=toy.train
    )
    np.testing.assert_allclose(np.load("out.npy"), model.predict_proba(toy.graph, logits), atol=1e-6)


def test_a_calibrator_that_does_not_suit_or_is_truncated(cli, arrays):
    arrays["logits"] = arrays["logits"][:, :3]
    arguments = ["apply", *options(arrays, ["logits"]), *OTHERS["apply"]]
    assert re.fullmatch(r"Error: (?=.*\b3\b)(?=.*\b4\b).*classes.*\n", cli(*arguments).err)
    model = Path("model.safetensors")
    model.write_bytes(model.read_bytes()[:-3])
    assert re.fullmatch(r"Error: .*(truncated|cut short).*\n", cli(*arguments).err)
