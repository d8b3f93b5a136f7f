"""Runs an op on both back ends, and compares values and gradients."""

import pytest
import torch
from hypothesis import strategies as st

import calkit
from calkit.ops.backend import extension

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
seeds = st.integers(0, 2**31)
widths = st.sampled_from([1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 41, 64, 70, 133])
sizes = st.sampled_from([0, 1, 2, 5, 33, 100, 700])


def random_csr(rows, columns, *, weighted=True, device="cpu"):
    """Has empty rows, repeated entries and, in its middle row, a hub."""
    lengths = torch.randint(7, (rows,)) * (columns > 0)
    lengths[rows // 2 : rows // 2 + 1] *= 150
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    indices = torch.randint(max(columns, 1), (int(offsets[-1]),))
    factors = [
        torch.rand(n) if weighted and torch.rand(()) < 0.7 else None for n in (len(indices), rows, columns)
    ]
    return calkit.Csr(offsets, indices, columns, *factors).to(device)


def values_and_gradients(op, inputs, backend):
    torch.manual_seed(0)
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    with calkit.use_backend(backend):
        outputs = op(*leaves)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        floats = [output for output in outputs if output.requires_grad]
        total = sum((output * torch.randn(output.shape).to(output)).sum() for output in floats)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return outputs + list(torch.autograd.grad(total, wanted, materialize_grads=True))


def assert_alike(actual, expected, tolerance=1e-4):
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(float(wanted.detach().abs().max()), 1) if wanted.numel() else 1
        torch.testing.assert_close(got, wanted.to(got), rtol=0, atol=tolerance * scale)


def assert_twins_agree(op, *inputs, oracle=None):
    """On every instruction set; the kernel must also give the same bits for any number of threads."""
    expected = values_and_gradients(op, inputs, "portable")
    if oracle:
        assert_alike(expected, values_and_gradients(oracle, inputs, "portable"))
    best, threads = extension.instruction_set, torch.get_num_threads()
    try:
        for instruction_set in extension.module.instruction_sets() if inputs[0].is_cpu else [best]:
            extension.use(instruction_set)
            torch.set_num_threads(1)
            actual = values_and_gradients(op, inputs, "native")
            assert_alike(actual, expected)
        torch.set_num_threads(3)
        assert_alike(values_and_gradients(op, inputs, "native"), actual, tolerance=0)
    finally:
        extension.use(best)
        torch.set_num_threads(threads)
