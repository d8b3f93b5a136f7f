import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import leaky_relu
from twins import (
    DEVICES,
    assert_alike,
    assert_twins_agree,
    random_csr,
    seeds,
    sizes,
    values_and_gradients,
    widths,
)

import calkit
from calkit import ops


def unscaled_csr(rows, columns, device="cpu"):
    matrix = random_csr(rows, columns)
    return calkit.Csr(matrix.offsets, matrix.indices, columns, matrix.values).to(device)


def operands(matrix, heads, width):
    rows, sources = matrix.shape
    shapes = [(rows, heads), (sources, heads), (sources, heads * width)]
    return [torch.randn(shape).to(matrix.device) for shape in shapes]


def row_by_row(matrix, query, key, states, product):
    """The formula in float64, with torch's own softmax."""
    query, key, states = query.double(), key.double(), states.double().unflatten(1, (key.shape[1], -1))
    out = [states[:0].flatten(1)]
    for row, (begin, end) in enumerate(zip(matrix.offsets, matrix.offsets[1:], strict=False)):
        sources = matrix.indices[begin:end]
        scores = query[row] * key[sources] if product else query[row] + key[sources]
        weights = leaky_relu(matrix.entry_values()[begin:end, None] * scores, 0.2).softmax(0)
        out.append((weights[:, :, None] * states[sources]).sum(0).flatten()[None])
    return torch.cat(out).float()


@pytest.mark.parametrize("device", DEVICES)
@given(
    seeds,
    sizes.filter(lambda n: n < 700),
    sizes,
    st.sampled_from([1, 2, 3, 8, 14, 19]),
    widths,
    st.booleans(),
)
def test_edge_softmax_follows_its_formula(device, seed, rows, sources, heads, width, product):
    torch.manual_seed(seed)
    matrix = unscaled_csr(rows, sources, device)
    assert_twins_agree(
        lambda *inputs: ops.edge_softmax(matrix, *inputs, product=product),
        *operands(matrix, heads, width),
        oracle=lambda *inputs: row_by_row(matrix, *inputs, product),
    )


@pytest.mark.parametrize("device", DEVICES)
@given(seeds, sizes, sizes, st.sampled_from([1, 2, 8, 19]), st.sampled_from([1, 3, 8, 70]), st.booleans())
def test_both_back_ends_drop_the_same_entries(device, seed, rows, sources, heads, width, product):
    torch.manual_seed(seed)
    matrix = unscaled_csr(rows, sources, device)
    assert_twins_agree(
        lambda *inputs: ops.edge_softmax(matrix, *inputs, product=product, dropout=0.4),
        *operands(matrix, heads, width),
    )


def test_dropout_takes_its_share_of_each_head_independently_and_rescales_the_rest():
    n = 500
    full = calkit.Csr(torch.arange(n + 1) * n, torch.arange(n).repeat(n), n)
    torch.manual_seed(0)
    weights = ops.edge_softmax(
        full, torch.zeros(n, 2), torch.zeros(n, 2), torch.eye(n).repeat(1, 2), dropout=0.25
    )
    kept = weights > 0
    torch.testing.assert_close(weights, kept / (0.75 * n))
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    assert (kept[:, :n] & kept[:, n:]).float().mean() == pytest.approx(0.75**2, abs=0.01)
    assert (kept[:, :n] & kept[:, :n].T).float().mean() == pytest.approx(0.75**2, abs=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_the_top_entry(device, backend, sign):
    matrix = calkit.Csr([0, 3], [0, 1, 2], 3, sign * torch.tensor([1.1e12, 3.3e12, 2.7e12])).to(device)
    inputs = [torch.tensor(x, device=device) for x in ([[0.7]], [[1.3]] * 3, [[1.0], [2.0], [3.0]])]
    out, *grads = values_and_gradients(lambda *x: ops.edge_softmax(matrix, *x, product=True), inputs, backend)
    assert out.item() == (2 if sign > 0 else 1)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("device", DEVICES)
def test_strided_inputs_and_many_blocks(device, monkeypatch):
    monkeypatch.setattr("calkit.ops.attention._TWIN_FLOATS", 100)
    torch.manual_seed(0)
    matrix = unscaled_csr(60, 60, device)
    assert_twins_agree(
        lambda wide, tall: ops.edge_softmax(matrix, wide[:, :2], tall.T, wide[:, 3:13]),
        torch.randn(60, 15).to(device),
        torch.randn(2, 60).to(device),
        oracle=lambda wide, tall: row_by_row(matrix, wide[:, :2], tall.T, wide[:, 3:13], False),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["native", "portable"])
@given(seeds, sizes, sizes, widths)
def test_sampled_product_picks_from_the_dense_product(device, backend, seed, rows, sources, width):
    torch.manual_seed(seed)
    matrix = random_csr(rows, sources, device=device)
    left, right = torch.randn(rows, width).to(device), torch.randn(sources, width).to(device)
    with calkit.use_backend(backend):
        values = ops.sampled_product(matrix, left, right).entry_values()
    assert_alike([values], [(left @ right.T)[matrix.rows_of_entries(), matrix.indices]])


@pytest.mark.parametrize(
    ("view", "heads", "sources", "message"),
    [
        ("normalized", 2, 300, "without scales"),
        ("adjacency", 4, 300, "6 columns .* 4 heads"),
        ("adjacency", 0, 300, "0 heads"),
        ("adjacency", 2, 299, r"states has the shape \[299, 6\]"),
    ],
)
def test_bad_arguments_are_named(toy, view, heads, sources, message):
    with pytest.raises(calkit.InputError, match=message):
        ops.edge_softmax(
            getattr(toy.graph, view),
            torch.ones(300, heads),
            torch.ones(sources, heads),
            torch.ones(sources, 6),
        )
