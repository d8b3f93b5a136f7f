"""Cutting and transposing in torch, which a GPU uses, against the dense matrix."""

import pytest
import torch
from hypothesis import given
from twins import DEVICES, random_csr, seeds, sizes

from calkit import Csr


@pytest.mark.parametrize("device", DEVICES)
@given(seeds, sizes, sizes)
def test_rows_columns_and_transpose(device, seed, rows, columns):
    torch.manual_seed(seed)
    matrix = random_csr(rows, columns, device=device)
    some_rows, some_columns = (torch.randperm(n)[: n // 2].to(device) for n in (rows, columns))
    entries = matrix._on_gpu()
    pairs = [
        (Csr(*entries), Csr(*entries.at_rows(some_rows).at_columns(some_columns).transposed())),
        (matrix, matrix.select(some_rows, some_columns).T),
    ]
    for whole, part in pairs:
        torch.testing.assert_close(part.to_dense(), whole.to_dense()[some_rows][:, some_columns].T)
