"""The ops on pairs of rows, against dense matrices from which each pair's edge is really deleted."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import DEVICES, assert_alike, assert_twins_agree, random_csr, seeds

import calkit
from calkit import Csr, ops
from calkit.ops import pairs as module
from calkit.ops.backend import extension

on_devices = pytest.mark.parametrize("device", DEVICES)


def symmetric(nodes, density, weighted):
    """Nodes 0 and 1 are hubs."""
    dense = torch.rand(nodes, nodes) < density
    dense[:2] = torch.rand(min(nodes, 2), nodes) < 0.9
    dense = (dense * (torch.randn(nodes, nodes).exp() if weighted else 1.0)).triu(1)
    return dense + dense.T


def sparse(dense, weighted=True):
    matrix = Csr.from_dense(dense)
    return matrix if weighted else Csr(matrix.offsets, matrix.indices, len(dense))


def by_deleting(dense, u, v):
    dense = dense.double().clone()
    dense[u, v] = dense[v, u] = 0
    degree = dense.sum(1)
    scale, left, right = degree.where(degree > 0, 1).rsqrt(), dense[u], dense[v]
    paths = (left * scale) @ dense @ (right * scale)
    return torch.stack([left @ right, left @ (right * scale**2), paths, degree[u], degree[v]])


def as_table(found):
    return [*found[:3], *found.degrees]


def on_every_back_end(compute, device):
    with calkit.use_backend("portable"):
        yield compute()
    best, threads = extension.instruction_set, torch.get_num_threads()
    try:
        for name in extension.module.instruction_sets() if device == "cpu" else [best]:
            extension.use(name)
            with calkit.use_backend("native"):
                yield compute()
    finally:
        extension.use(best)
        torch.set_num_threads(threads)


@on_devices
@settings(max_examples=12)
@given(seeds, st.sampled_from([1, 2, 5, 40, 300]), st.sampled_from([0, 0.01, 0.1]), st.booleans())
def test_paths_are_those_without_the_own_edge(device, seed, nodes, density, weighted):
    torch.manual_seed(seed)
    dense = symmetric(nodes, density, weighted)
    pairs = torch.randint(nodes, (2, 30))
    pairs[0, :12], pairs[1, 8:16] = 0, min(nodes - 1, 1)
    expected = torch.stack([by_deleting(dense, u, v) for u, v in pairs.T], dim=1).to(device)
    edges = sparse(dense, weighted).to(device)
    for found in on_every_back_end(lambda: ops.pair_paths(edges, pairs), device):
        for got, wanted in zip(as_table(found), expected.float(), strict=True):
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-7)


def test_an_own_edge_changes_no_bit_nor_do_threads_and_pieces(monkeypatch):
    torch.manual_seed(0)
    dense, pairs = symmetric(200, 0.02, False), torch.randint(200, (2, 2100))
    if extension.instruction_set == "emulated":
        pytest.skip("a warp shares out a row by its entries' places, so it rounds differently")
    whole = torch.stack(as_table(ops.pair_paths(sparse(dense, False), pairs)))
    for row in range(20):
        (u, v), changed = pairs[:, row], dense.clone()
        changed[u, v] = changed[v, u] = (1 - dense[u, v]) * (u != v)
        alone = ops.pair_paths(sparse(changed, False), pairs[:, row : row + 1])
        assert torch.equal(torch.cat(as_table(alone)), whole[:, row])
    monkeypatch.setattr(module, "_CALL_PAIRS", 2050)
    monkeypatch.setattr(module, "_TWIN_ENTRIES", 5000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(torch.stack(as_table(ops.pair_paths(sparse(dense, False), pairs))), whole)
    with calkit.use_backend("portable"):
        assert_alike(as_table(ops.pair_paths(sparse(dense, False), pairs)), whole)


@pytest.mark.slow
def test_two_hubs_meet_once_and_not_for_each_pair():
    """Walking one hub's row for each pair would take 9e10 steps."""
    leaves = torch.arange(2, 300_002)
    spokes = torch.stack([leaves.repeat(2), torch.arange(2).repeat_interleave(len(leaves))])
    edges = calkit.Graph(spokes, undirected=True, self_loops=False).adjacency
    found = ops.pair_paths(edges, spokes)
    expected = (len(leaves) - 1) / (2 * len(leaves)) ** 0.5
    torch.testing.assert_close(found.three_steps, torch.full_like(found.three_steps, expected))


@on_devices
@settings(max_examples=15)
@given(seeds, st.sampled_from([1, 5, 100]), st.sampled_from([1, 7, 70]))
def test_products(device, seed, rows, columns):
    """The sparse rows have scales, repeats and no order."""
    torch.manual_seed(seed)
    matrix, (u, v) = random_csr(rows, columns, device=device), (pairs := torch.randint(rows, (2, 40)))
    dense = matrix.to_dense()
    for found in on_every_back_end(lambda: ops.pair_products(matrix, pairs), device):
        assert_alike([found], [(dense[u] * dense[v]).sum(1)])
    assert_twins_agree(lambda x: ops.pair_products(x, pairs), dense, oracle=lambda x: (x[u] * x[v]).sum(1))


def test_no_pairs_and_bad_ones():
    edges = sparse(symmetric(5, 0.5, False))
    assert ops.pair_paths(edges, torch.zeros(2, 0)).degrees.shape == (2, 0)
    for pairs, message in ([[0], [5]], "node 5"), ([[-1], [0]], "node -1"), ([[0, 1]] * 3, "Transpose"):
        for op in ops.pair_paths, ops.pair_products:
            with pytest.raises(calkit.InputError, match=message):
                op(edges, pairs)
    with pytest.raises(calkit.InputError, match="square"):
        ops.pair_paths(Csr.from_dense(torch.ones(2, 3)), [[0], [1]])
