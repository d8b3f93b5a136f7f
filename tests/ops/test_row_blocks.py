"""A large matrix goes to the kernels in parts, so that Ctrl-C is answered. Here the parts are made tiny."""

import pytest
import torch
from hypothesis import given
from twins import assert_twins_agree, random_csr, seeds, sizes, widths

import calkit
from calkit import ops
from calkit.ops.backend import extension


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("calkit.ops.row_blocks.BLOCK_ENTRIES", 50)
    monkeypatch.setattr("calkit.ops.sparse_product._CALL_PRODUCTS", 3000)


@given(seeds, sizes, widths)
def test_products(seed, rows, width):
    torch.manual_seed(seed)
    matrix = random_csr(rows, 40)

    def op(x, y, bias):
        terms = [ops.Term(matrix, x, (2, 0)), ops.Term(matrix, y)]
        return ops.product_sum(terms, bias, 3 * width), matrix @ x

    assert_twins_agree(op, torch.randn(40, 2 * width), torch.randn(40, 3 * width), torch.randn(3 * width))


@given(seeds, sizes, widths)
def test_gated_aggregate(seed, rows, width):
    torch.manual_seed(seed)
    matrix, experts = random_csr(rows, 40), torch.randint(3, (rows, 2))

    def op(hidden, weight, bias, gates):
        return ops.gated_aggregate(matrix, hidden, weight, bias, experts, gates, relu=True, dropout=0.3)

    assert_twins_agree(op, *map(torch.randn, [(40, 3 * width), (3, width, 7), (3, 7), (rows, 2)]))


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_attention(dropout):
    torch.manual_seed(0)
    structure, left, right = random_csr(100, 40, weighted=False), torch.randn(100, 5), torch.randn(40, 5)
    matrix = ops.sampled_product(structure, left, right)
    torch.testing.assert_close(matrix.values, (left @ right.T)[matrix.rows_of_entries(), matrix.indices])
    inputs = map(torch.randn, [(100, 3), (40, 3), (40, 15)])
    assert_twins_agree(lambda *inputs: ops.edge_softmax(matrix, *inputs, dropout=dropout), *inputs)


def test_no_call_does_more_than_a_block_and_a_strip(monkeypatch):
    matrix = calkit.Csr(torch.arange(0, 1001, 10), torch.arange(1000) % 40, 40)
    calls = []
    monkeypatch.setattr(
        extension, "run", lambda _, handle, x, out, spans, *rest: calls.append((len(out), spans))
    )
    with calkit.use_backend("native"):
        matrix @ torch.ones(40, 64)
    assert calls == [(10, ((0, 0, 32),)), (10, ((32, 32, 32),))] * 10
