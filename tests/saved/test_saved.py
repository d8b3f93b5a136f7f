"""Files that earlier versions saved still open, and damaged ones give one clear error."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import calkit

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*.safetensors"))
DATA = load_file(HERE / "inputs.tensors")
GRAPH = calkit.Graph(DATA["edges"], features=DATA["features"])


def manifest_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["calkit"])


def edited(name, folder, change):
    manifest = manifest_of(HERE / f"{name}.safetensors")
    change(manifest)
    path = folder / "edited.safetensors"
    save_file(load_file(HERE / f"{name}.safetensors"), path, {"calkit": json.dumps(manifest)})
    return path


def test_every_built_in_calibrator_has_a_file():
    entries = calkit.Registry().entries("calibrator")
    built_in = {entry.name for entry in entries if entry.factory.__module__.startswith("calkit_plugins")}
    assert built_in == {manifest_of(file)["calibrator"] for file in FILES}, "run tests/saved/add.py"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_saved_file_gives_what_it_gave_on_either_back_end(file):
    probs = {}
    for backend in ("native", "portable"):
        with calkit.use_backend(backend):
            probs[backend] = calkit.load(file).predict_proba(GRAPH, DATA["logits"])
    np.testing.assert_allclose(probs["portable"], probs["native"], rtol=0, atol=1e-5)
    # The stored output may come from another processor, whose linear algebra rounds differently.
    np.testing.assert_allclose(probs["native"], np.load(file.with_suffix(".npy")), rtol=0, atol=1e-4)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_file_from_before_edge_weights_ignores_them(file):
    weights = torch.arange(DATA["edges"].shape[1]) % 5
    graph, model = calkit.Graph(DATA["edges"], features=DATA["features"], weights=weights), calkit.load(file)
    assert model.predict_proba(graph, DATA["logits"]).equal(model.predict_proba(GRAPH, DATA["logits"]))


@pytest.mark.parametrize("name", ["sets", "abstain", "flag"])
def test_a_saved_rule_decides_as_it_did(name):
    rule, expected = (
        calkit.load(HERE / "rules" / f"{name}.safetensors"),
        np.load(HERE / "rules" / f"{name}.npy"),
    )
    # A threshold is some node's own score, which another processor may round to its other side.
    assert (
        rule.decide(GRAPH, DATA["logits"]).numpy() != expected
    ).sum() <= 2 and 0.1 < expected.mean() < 0.99


@pytest.mark.slow
def test_a_new_process_gives_identical_output(toy, tmp_path):
    known = torch.where(torch.arange(300) < 160, toy.labels, -1)
    expected = {}
    for entry in calkit.Registry().entries("calibrator"):
        model = calkit.calibrator(entry.name)
        model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
        model.save(tmp_path / entry.name)
        expected[entry.name] = model.predict_proba(toy.graph, toy.logits)
    torch.save((toy.edge_index, toy.features, toy.logits, known, expected), tmp_path / "job.pt")
    script = """
import torch, calkit
edges, features, logits, known, expected = torch.load("job.pt")
graph = calkit.Graph(edges, features=features)
loaded = {name: calkit.load(name).predict_proba(graph, logits, known=known) for name in expected}
print([name for name in expected if not torch.equal(loaded[name], expected[name])])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"


def test_labels_are_saved_only_on_request(toy, tmp_path):
    model = calkit.calibrator("evidence")
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    model.save(tmp_path / "plain")
    model.save(tmp_path / "embedded", embed_labels=True)
    assert all(key.startswith("module.") or key == "train" for key in load_file(tmp_path / "plain"))
    assert all(300 not in tensor.shape for tensor in load_file(tmp_path / "plain").values())
    assert load_file(tmp_path / "embedded")["known"].tolist() == toy.labels[:160].tolist() + [-1] * 140
    with pytest.raises(calkit.InputError, match="known="):
        calkit.load(tmp_path / "plain").predict_proba(toy.graph, toy.logits)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    model, path = calkit.load(HERE / "ts.safetensors"), tmp_path / "model"
    model.save(path)
    before, model.metadata["bad"] = path.read_bytes(), object()
    with pytest.raises(calkit.InputError, match="JSON"):
        model.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format=2), "format version 2"),
        (lambda manifest: manifest.update(calibrator="this"), r"no calibrator 'this'.*-p FILE"),
        (lambda manifest: manifest["options"].update(experts=["this"]), r"no expert 'this'.*-p FILE"),
        (lambda manifest: manifest["options"].update(plugins=["this"]), "no option 'plugins'"),
        (lambda manifest: manifest["options"].update(hidden=17), "weights do not fit"),
        (lambda manifest: manifest["shapes"].update(features=400_000_000), "larger model than the file"),
        (lambda manifest: manifest.update(checksum="0"), "weights are damaged"),
        (lambda manifest: manifest.pop("shapes"), "manifest is damaged"),
    ],
)
def test_a_wrong_manifest_names_the_cause(change, message, tmp_path):
    with pytest.raises(calkit.InputError, match=message):
        calkit.load(edited("gets", tmp_path, change))
    assert "this" not in sys.modules


def test_a_pickle_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "model").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(calkit.InputError, match="not a saved calibrator"):
        calkit.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def assert_works_or_is_refused(path):
    try:
        probs = calkit.load(path).predict_proba(GRAPH, DATA["logits"])
    except calkit.InputError as error:
        assert str(error)
    else:
        assert probs.shape == DATA["logits"].shape and probs.isfinite().all()


scalars = st.none() | st.booleans() | st.integers(-3, 9) | st.integers() | st.floats() | st.text(max_size=5)
json_values = (
    scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.text(max_size=3), scalars, max_size=2)
)


@settings(max_examples=300)
@given(st.sampled_from(FILES), st.sampled_from([None, "options", "shapes"]), st.integers(0, 99), json_values)
def test_fuzzed_manifests(tmp_path, file, section, position, value):
    def change(manifest):
        part = manifest[section] if section else manifest
        part[list(part)[position % len(part)]] = value

    assert_works_or_is_refused(edited(file.stem, tmp_path, change))


@settings(max_examples=150)
@given(st.sampled_from(FILES), st.floats(0, 1), st.none() | st.integers(0, 255))
def test_fuzzed_bytes(tmp_path, file, where, byte):
    content = bytearray(file.read_bytes())
    position = int(where * (len(content) - 1))
    content[position:] = b"" if byte is None else bytes([byte]) + content[position + 1 :]
    (tmp_path / "model").write_bytes(content)
    assert_works_or_is_refused(tmp_path / "model")


@pytest.mark.parametrize("name", ["evidence", "correct_smooth"])
@pytest.mark.parametrize("form", [torch.clone, lambda x: x * (x > 1)], ids=["dense", "sparse"])
def test_labels_are_not_lent_to_other_features_on_the_same_edges(toy, name, form, tmp_path):
    graph, again, other = (toy.graph.with_features(form(x)) for x in (*[toy.features] * 2, -toy.features))
    model = calkit.calibrator(name).fit(graph, toy.logits, toy.labels, calibration=toy.calibration)
    model.save(tmp_path / "model", embed_labels=True)
    expected = model.predict_proba(graph, toy.logits)
    for each in model, calkit.load(tmp_path / "model"):
        assert torch.equal(each.predict_proba(again, toy.logits), expected)
        with pytest.raises(calkit.InputError, match=r"other features.*known="):
            each.predict_proba(other, toy.logits)
        assert each.predict_proba(other, toy.logits, known=model.fitted.known).isfinite().all()


@pytest.mark.parametrize(("spec", "features"), [("correct_smooth", None), ("gats:max_epochs=1", range(300))])
def test_the_edges_decide_if_no_features_are_given_or_no_labels_are_read(toy, spec, features):
    model = calkit.calibrator(spec)
    model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
    probs = model.predict_proba(toy.graph.with_features(features), toy.logits)
    assert torch.equal(probs, model.predict_proba(toy.graph, toy.logits))
