"""What pairs of a matrix's rows have in common."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from calkit.errors import InputError
from calkit.ops.arguments import expect
from calkit.ops.attention import sampled_product
from calkit.ops.backend import extension, launch, runs_natively
from calkit.ops.csr import Csr
from calkit.ops.products import propagated
from calkit.ops.segments import segment_reduce
from calkit.ops.sparse_product import native_handle
from calkit.utils.checks import as_pairs

_CALL_PAIRS = 1 << 18  # in one call of the kernel, so that Ctrl-C is heard in between
_TWIN_ENTRIES = 1 << 20


class PairPaths(NamedTuple):
    """Sums over the paths between each pair's ends, without the pair's own edge. d is the weighted degree.

    A path counts with the product of its edges' weights.
    """

    common: Tensor  # [M]: paths u - c - v
    resource: Tensor  # [M]: those paths, each divided by d(c)
    three_steps: Tensor  # [M]: paths u - a - b - v, each divided by sqrt(d(a) d(b))
    degrees: Tensor  # [2, M]: d(u) and d(v)


def pair_paths(edges: Csr, pairs: Any) -> PairPaths:
    """For [2, M] `pairs`, in a symmetric matrix with an empty diagonal and no negative entry. No gradient."""
    if not isinstance(edges, Csr) or edges.shape[0] != edges.shape[1]:
        raise InputError("edges must be a square calkit.Csr, such as context.pairs.edges.")
    pairs, edges = as_pairs(pairs, edges.shape[0]).to(edges.device), _plain(edges)
    degree = edges.cached(_row_sums)
    scale = torch.where(degree > 0, degree.rsqrt(), 0).float()
    common, resource, three_steps, own = _pair_sums(edges, pairs, scale).T
    return PairPaths(common, resource, three_steps, (degree[pairs] - own).clamp_(min=0).float())


def pair_products(rows: Tensor | Csr, pairs: Any) -> Tensor:
    """[M]: <rows[u], rows[v]> for each of the [2, M] `pairs`."""
    if not isinstance(rows, Csr):
        expect(rows, "rows", None, None)
    pairs = as_pairs(pairs, rows.shape[0]).to(rows.device)
    if isinstance(rows, Csr):
        return _pair_sums(_plain(rows), pairs, None)[:, 0]
    return _DenseProducts.apply(rows, pairs)


class _DenseProducts(torch.autograd.Function):
    """The pairs become the entries of a sparse matrix, so no row is copied for each of its pairs."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, pairs: Tensor) -> Tensor:
        first, ctx.order = pairs[0].sort(stable=True)
        offsets = torch.searchsorted(first, torch.arange(len(rows) + 1, device=rows.device))
        ctx.entries, ctx.native = Csr(offsets, pairs[1, ctx.order], len(rows)), runs_natively(rows)
        ctx.save_for_backward(rows)
        products = sampled_product(ctx.entries, rows, rows).entry_values().to(rows.dtype)
        return torch.empty_like(products).index_copy_(0, ctx.order, products)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rows,), entries = ctx.saved_tensors, ctx.entries
        matrix = Csr(entries.offsets, entries.indices, len(rows), grad[ctx.order])
        return propagated(matrix, rows, ctx.native) + propagated(matrix.T, rows, ctx.native), None


def _plain(matrix: Csr) -> Csr:
    return matrix.cached(_plain_copy) or matrix


def _plain_copy(matrix: Csr) -> Csr | None:
    """With rising rows and no scales; None if it is so already."""
    falls = (matrix.indices[1:] <= matrix.indices[:-1]).nonzero()[:, 0] + 1
    if not torch.isin(falls, matrix.offsets).all():
        ordered = matrix.to_scipy()
        ordered.sum_duplicates()
        return Csr.from_scipy(ordered).to(matrix.device)
    if matrix.row_scale is None and matrix.column_scale is None:
        return None
    return Csr(matrix.offsets, matrix.indices, matrix.shape[1], matrix.entry_values())


def _row_sums(matrix: Csr) -> Tensor:
    """In float64, so that an edge can be taken out again."""
    if matrix.values is None:
        return matrix.offsets.diff().double()
    return segment_reduce(matrix.values.double(), matrix.offsets)


def _pair_sums(matrix: Csr, pairs: Tensor, scale: Tensor | None) -> Tensor:
    """`PairSums` of csrc/ops.h, for pairs in any order."""
    out = torch.empty(pairs.shape[1], 1 if scale is None else 4, dtype=torch.float32, device=matrix.device)
    # Ties go by number, so that (u, v) and (v, u) round alike.
    rank = matrix.offsets.diff()[pairs] * matrix.shape[0] + pairs
    heavy, light = torch.where(rank[0] >= rank[1], pairs, pairs.flip(0)).int()
    heavy, order = heavy.sort()
    parts = (values.split(_CALL_PAIRS) for values in (heavy, light[order], out))
    for u, v, part in zip(*parts, strict=True):
        if runs_natively(out):
            extension.run("pair_sums", matrix.cached(native_handle), u, v, scale, part, launch(out))
        else:
            part.copy_(_Twin(matrix, scale).sums(u.long(), v.long()))
    return torch.empty_like(out).index_copy_(0, order, out)


class _Twin:
    """As the CUDA kernel: where two rows meet, the shorter is walked and the longer is searched."""

    def __init__(self, matrix: Csr, scale: Tensor | None) -> None:
        self.matrix, self.scale, self.lengths = matrix, scale, matrix.offsets.diff()
        self.keys = matrix.rows_of_entries() * matrix.shape[1] + matrix.indices
        self.values = matrix.entry_values().double()

    def sums(self, u: Tensor, v: Tensor) -> Tensor:
        common = self.meet(u, v, None)
        if self.scale is None:
            return common[:, None]
        paths = torch.zeros_like(common)
        for pair, b, weight in self.entries(v):
            steps = self.meet(u[pair], b, self.scale, without=v[pair])
            paths.index_add_(0, pair, steps * self.scale[b] * weight * (b != u[pair]))
        return torch.stack([common, self.meet(u, v, self.scale.double() ** 2), paths, self.at(u, v)], dim=1)

    def meet(self, first: Tensor, second: Tensor, scale: Tensor | None, without: Any = None) -> Tensor:
        """sum_c A[first, c] scale[c] A[second, c], over the c other than `without`."""
        walked = torch.where(self.lengths[first] < self.lengths[second], first, second)
        searched, sums = first + second - walked, self.values.new_zeros(len(first))
        for item, column, weight in self.entries(walked):
            terms = weight * self.at(searched[item], column) * (1 if scale is None else scale[column])
            sums.index_add_(0, item, terms if without is None else terms * (column != without[item]))
        return sums

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        if not len(self.keys):
            return self.values.new_zeros(len(rows))
        keys = rows * self.matrix.shape[1] + columns
        places = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        return self.values[places] * (self.keys[places] == keys)

    def entries(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The entries of `rows`, some at a time: each one's place in `rows`, its column and its value."""
        ends = self.lengths[rows].cumsum(0)
        total, shift = int(ends[-1]) if len(rows) else 0, self.matrix.offsets[rows + 1] - ends
        for start in range(0, total, _TWIN_ENTRIES):
            count = torch.arange(start, min(start + _TWIN_ENTRIES, total), device=rows.device)
            item = torch.searchsorted(ends, count, right=True)
            entry = count + shift[item]
            yield item, self.matrix.indices[entry].long(), self.values[entry]
