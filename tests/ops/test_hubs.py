"""Rows that end just before, at and after the places where the CUDA kernels split a hub across warps."""

import pytest
import torch
from twins import DEVICES, assert_alike, assert_twins_agree, values_and_gradients

import calkit
from calkit import ops

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.parametrize("width", [4, 5, 136])]
LENGTHS = [0, 128, 0, 256, 127, 129, 0, 0, 257, 1, 1500, *[0] * 40, 255, 0]
ROWS, SOURCES = len(LENGTHS), 7


@pytest.fixture
def matrix(device):
    """So few sources make hubs of the transpose's rows too."""
    torch.manual_seed(0)
    offsets, entries = torch.tensor([0, *LENGTHS]).cumsum(0), sum(LENGTHS)
    return calkit.Csr(offsets, torch.randint(SOURCES, (entries,)), SOURCES, torch.randn(entries)).to(device)


def normal(device, *shapes):
    return [torch.randn(shape).to(device) for shape in shapes]


def test_propagate(device, matrix, width):
    assert_twins_agree(lambda x: matrix @ x, *normal(device, (SOURCES, width)))


def test_gated_aggregate(device, matrix, width):
    experts = torch.randint(3, (ROWS, 2)).to(device)

    def op(hidden, weight, bias, gates):
        return ops.gated_aggregate(matrix, hidden, weight, bias, experts, gates, relu=True, dropout=0.3)

    inputs = normal(device, (SOURCES, 3 * width), (3, width, 3), (3, 3), (ROWS, 2))
    assert_twins_agree(op, *inputs)
    expected = values_and_gradients(op, inputs, "portable")[:1]
    torch.manual_seed(0)
    with torch.no_grad():
        assert_alike([op(*inputs)], expected)


def test_edge_softmax(device, matrix, width):
    inputs = normal(device, (ROWS, 3), (SOURCES, 3), (SOURCES, 3 * width))
    assert_twins_agree(lambda *inputs: ops.edge_softmax(matrix, *inputs, dropout=0.3), *inputs)


def test_sampled_product(device, matrix, width):
    left, right = normal(device, (ROWS, width), (SOURCES, width))
    expected = (left @ right.T)[matrix.rows_of_entries(), matrix.indices]
    torch.testing.assert_close(ops.sampled_product(matrix, left, right).values, expected, rtol=0, atol=1e-4)
