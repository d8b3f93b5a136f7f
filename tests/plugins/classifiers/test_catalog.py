import subprocess
import sys

import pytest

import calkit
from calkit.classifiers import fit_classifier


def fit(toy, spec, **options):
    sets = {"train": toy.train, "validation": toy.calibration}
    return fit_classifier(spec, toy.graph, toy.labels, 4, **sets, **options)


@pytest.mark.slow
def test_a_dataset_s_name_matters_under_the_paper_protocol_alone(toy):
    assert fit(toy, "gcn", dataset="cora")(toy.graph).equal(fit(toy, "gcn")(toy.graph))
    widths = [
        len(fit(toy, "gcn", dataset=name, protocol="paper", epochs=1).biases[0]) for name in ("cora", "cs")
    ]
    assert widths == [16, 64]


def test_options_override_the_paper_s_settings(toy):
    assert len(fit(toy, "gcn:hidden=5", dataset="cora", protocol="paper", epochs=1).biases[0]) == 5


@pytest.mark.parametrize(("spec", "message"), [("gcn:layers=1", "at least 2"), ("gat:hidden=12", "8 heads")])
def test_impossible_shapes_are_refused(toy, spec, message):
    with pytest.raises(calkit.InputError, match=message):
        fit(toy, spec)


@pytest.mark.slow
def test_the_registry_loads_no_network_and_no_reader():
    code = "import calkit, sys; calkit.Registry(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    families = ("calkit.classifiers.", "calkit_plugins.classifiers.", "calkit.data.", "calkit.collections.")
    names = {name.rpartition(".")[2] for name in loaded.split() if name.startswith(families)}
    assert names == {"classifier", "catalog", "presets"}
