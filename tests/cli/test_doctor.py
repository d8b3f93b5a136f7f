import json
import sys
from types import SimpleNamespace

import pytest
import torch

import calkit
from calkit.ops.backend import extension
from calkit.ops.devices import kernel_fault


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("CALKIT_BACKEND", raising=False)


@pytest.fixture
def old_driver(monkeypatch):
    """A GPU that torch can use, but on which the kernels do not load."""
    module = SimpleNamespace(cuda_built=True, cuda_obstacle=lambda device: "the driver is too old")
    monkeypatch.setattr(
        extension, "__dict__", {"module": module, "instruction_set": "generic", "_probed": {}}
    )
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_name": "Some GPU", "get_device_capability": (8, 6)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    kernel_fault.cache_clear()
    yield
    kernel_fault.cache_clear()


def test_json_tells_what_runs(cli):
    report = json.loads(cli("doctor", "--json").out)
    assert report["native"] is True
    assert report["cuda_built"] is extension.module.cuda_built
    assert report["cuda_available"] is torch.cuda.is_available()
    assert report["instruction_set"] in extension.module.instruction_sets()
    assert report["threads"] == torch.get_num_threads()
    assert torch.__version__.startswith(report["versions"]["torch"])


def test_a_missing_extension_comes_with_its_cause_and_cure(cli, monkeypatch):
    monkeypatch.setattr(
        extension, "__dict__", {"module": None, "failure": "no such file", "instruction_set": ""}
    )
    report = json.loads(cli("doctor", "--json").out)
    assert (report["native"], report["cuda_built"], report["backend"]) == (False, False, "portable")
    plain = cli("doctor")
    assert plain.status == 0
    assert "no such file" in plain.out
    assert "CALKIT_BUILD_NATIVE=1 pip install" in plain.out


def test_missing_cuda_kernels_come_with_their_cure(cli, monkeypatch):
    monkeypatch.setattr(extension.module, "cuda_built", False)
    assert "CALKIT_BUILD_CUDA=1 pip install" in cli("doctor").out


def test_kernels_that_do_not_load_leave_the_cpus(cli, old_driver):
    report = json.loads(cli("doctor", "--json").out)
    assert report["backend"] == "native-generic"
    assert "the driver is too old" in report["advice"][0]
    assert "CALKIT_CUDA_ARCHS=86" in report["advice"][0]
    with pytest.raises(calkit.InputError, match="the driver is too old"), calkit.use_backend("native"):
        calkit.backend_name("cuda")


@pytest.mark.pyg
def test_a_working_pyg_needs_no_advice(cli):
    report = json.loads(cli("doctor", "--json").out)
    assert report["pyg_works"] is True and "PyG" not in str(report["advice"])


def test_a_pyg_that_does_not_import_comes_with_its_cause_and_cure(cli, broken_pyg):
    assert json.loads(cli("doctor", "--json").out)["pyg_works"] is False
    out = cli("doctor").out
    assert "does not import" in out and "ModuleNotFoundError" in out and "Python 3.14 and torch 2.15" in out


def test_a_pyg_whose_layers_fail_when_they_run_is_noticed(cli, broken_pyg, monkeypatch):
    def layer(x, edge_index):
        raise TypeError("an argument is missing")

    monkeypatch.setitem(sys.modules, "torch_geometric.nn", SimpleNamespace(GCNConv=lambda *_: layer))
    out = cli("doctor").out
    assert "its layers fail" in out and "TypeError: an argument is missing" in out
