from types import SimpleNamespace

import pytest
import torch

import calkit
from calkit.ops import devices
from calkit.ops.backend import extension

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def untried():
    devices.kernel_fault.cache_clear()
    yield
    devices.kernel_fault.cache_clear()


@pytest.fixture
def two_gpus(monkeypatch):
    for name, answer in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_right_kernels_pass_the_trial_whatever_torchs_settings(device):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert devices.kernel_fault(torch.device(device)) == ""
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("wrong", [0.0, float("nan")])
@pytest.mark.parametrize("op", ["propagate", "edge_softmax", "gated_aggregate"])
def test_one_wrong_row_fails_the_trial(monkeypatch, op, wrong):
    right = getattr(devices, op)

    def faulty(*arguments, **options):
        result = right(*arguments, **options)
        is_native = calkit.backend_name() != "portable"
        return result.index_fill(0, torch.tensor([len(result) - 1]), wrong) if is_native else result

    monkeypatch.setattr(devices, op, faulty)
    assert "wrong results" in devices.kernel_fault(CPU)


def test_auto_leaves_a_gpu_without_kernels_and_says_why(two_gpus, monkeypatch):
    monkeypatch.setattr(extension.module, "cuda_built", False)
    with pytest.warns(UserWarning, match="runs on the CPU, since calkit was built without kernels for cuda"):
        assert devices.resolve_device("auto") == CPU
    assert devices.resolve_device("cuda:1") == torch.device("cuda", 1)


def test_auto_leaves_a_gpu_that_torch_cannot_use(two_gpus, monkeypatch):
    def refuse(matrix, device):
        if device != CPU:
            raise RuntimeError("CUDA error: no kernel image is available\nand advice on debugging")
        return matrix

    monkeypatch.setattr(extension, "obstacle", lambda *_: "")
    monkeypatch.setattr(calkit.Csr, "to", refuse)
    with pytest.warns(UserWarning, match=r"failed \(CUDA error: no kernel image is available\)"):
        assert devices.resolve_device("auto") == CPU


def test_auto_takes_a_gpu_that_passes(two_gpus, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "kernel_fault", lambda device: "")
        assert devices.resolve_device("auto") == torch.device("cuda", 0)


def test_the_gpu_that_is_asked_for_is_the_one_that_is_probed(two_gpus, monkeypatch):
    module = SimpleNamespace(cuda_built=True, cuda_obstacle=lambda index: "too old" * index)
    monkeypatch.setattr(extension, "module", module)
    monkeypatch.setattr(extension, "_probed", {})
    with calkit.use_backend("native"):
        assert calkit.backend_name("cuda:0") == "native-cuda"
        with pytest.raises(calkit.InputError, match="too old"):
            calkit.backend_name("cuda:1")
