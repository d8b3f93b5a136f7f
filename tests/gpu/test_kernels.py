"""What only a real device can show. tests/ops compares the kernels with their twins."""

import pytest
import torch
from twins import random_csr

import calkit
from calkit import ops

pytestmark = pytest.mark.gpu


def test_kernels_queue_on_the_current_stream():
    torch.manual_seed(0)
    matrix, x = random_csr(700, 100, device="cuda"), torch.ones(100, 8, device="cuda")
    expected = 2 * (matrix @ x)
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix @ x  # a first allocation on the stream would wait for the device
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)
        out = matrix @ x.mul_(2)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_kernels_run_on_their_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    matrix = random_csr(700, 100, device="cuda:1")
    x = torch.randn(100, 8, device="cuda:1")
    torch.testing.assert_close(matrix @ x, matrix.to_dense() @ x, rtol=0, atol=1e-3)
    assert torch.cuda.current_device() == 0


def test_offsets_pass_32_bits():
    rows, width = 2**22 + 1, 1024
    if torch.cuda.mem_get_info()[0] < 9 * rows * width:
        pytest.skip("needs 39 GB on the GPU")
    x = torch.zeros(rows, width, device="cuda")
    x[-1] = torch.arange(width)
    last = calkit.Csr([0, 1], [rows - 1], rows).to("cuda")
    assert torch.equal(ops.activate(x)[-1], x[-1])
    assert torch.equal((last @ x)[0], x[-1])
    assert torch.equal((last.T @ x[-1:])[-1], x[-1])


def test_a_hub_of_millions_is_summed_alike_every_time():
    n = 10_000_000
    hub = calkit.Csr([0, n], torch.arange(n), n).to("cuda")
    x = torch.rand(n, 4, device="cuda")
    assert torch.equal(hub @ x, hub @ x)
    torch.testing.assert_close((hub @ x)[0], x.double().sum(0).float(), rtol=1e-5, atol=0)
