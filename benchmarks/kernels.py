"""The ops on their own, and the building of a graph."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import calkit
from benchmarks.dgl_process import with_dgl_apart
from benchmarks.harness import Case, Contest, Side
from benchmarks.inputs import job, size_of
from benchmarks.plain import products as plain
from benchmarks.plain.libraries import CsrProduct, torch_csr
from benchmarks.plain.products import Product
from calkit import ops

EXPERTS = 7
HAS_SCATTER = importlib.util.find_spec("torch_scatter") is not None


def _products(matrix: calkit.Csr, width: int) -> dict[str, Product]:
    """x -> matrix @ x in each peer library."""
    products: dict[str, Product] = {
        "torch CSR": partial(CsrProduct.apply, torch_csr(matrix), torch_csr(matrix.T)),
        "DGL": plain.dgl_product(matrix),
    }
    # torch-scatter needs a row of memory for each edge.
    if HAS_SCATTER and matrix.nnz * width < 2**28:
        from torch_scatter import segment_csr

        sources, values = matrix.indices.long(), matrix.entry_values()
        products["torch-scatter"] = lambda x: segment_csr(
            x.index_select(0, sources) * values[:, None], matrix.offsets
        )
    return products


def propagation(name: str, width: int) -> Contest:
    matrix = job(name).graph.normalized
    x = torch.randn(matrix.shape[1], width)
    peers = {label: partial(product, x) for label, product in _products(matrix, width).items()}
    return Contest(partial(ops.propagate, matrix, x), with_dgl_apart(peers))


def aggregation(name: str, width: int, k: int) -> Contest:
    """At the calibration rows, from the states of their neighbours only."""
    data = job(name)
    batch = calkit.Batch(calkit.Context(data.graph, data.logits), data.split.calibration)
    matrix, classes = data.graph.normalized.select(batch.rows, batch.sources), data.logits.shape[1]
    rows, sources = matrix.shape
    shapes = [(sources, EXPERTS * width), (EXPERTS, width, classes), (EXPERTS, classes), (rows, k)]
    hidden, weight, bias, gates = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    experts, grad = torch.rand(rows, EXPERTS).topk(k).indices, torch.randn(rows, classes)

    def side(forward: Callable[..., Tensor], *arguments: Any) -> Side:
        return partial(plain.with_gradients, partial(forward, *arguments), leaves, grad)

    products = _products(matrix, EXPERTS * width)
    peers = {label: side(plain.gated_aggregate, each, experts, leaves) for label, each in products.items()}
    return Contest(
        side(ops.gated_aggregate, matrix, hidden, weight, bias, experts, gates), with_dgl_apart(peers)
    )


def building(name: str) -> Contest:
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import to_torch_csr_tensor

    graph = job(name).fresh_graph()
    nodes, edges = graph.num_nodes, graph.edge_index[:, torch.randperm(graph.num_edges)]

    def theirs() -> Tensor:
        looped, weights = gcn_norm(edges, num_nodes=nodes)
        return to_torch_csr_tensor(looped, weights, size=(nodes, nodes))

    def agree(ours: calkit.Csr, other: Tensor) -> None:
        x = torch.rand(nodes, 1)
        torch.testing.assert_close(ours @ x, other @ x, rtol=1e-3, atol=1e-5)

    return Contest(lambda: calkit.Graph(edges, nodes).normalized, {"PyG": theirs}, agree)


def cases() -> Iterator[Case]:
    fused = "Gated aggregation, forward and backward"
    settings = [
        ("cora", 16, 2),
        ("pubmed", 16, 1),
        ("pubmed", 23, 7),
        ("computers", 16, 2),
        ("mostly hubs", 41, 2),
    ]
    for name, width, k in [*settings, ("generated-arxiv", 16, 2), ("generated-reddit", 64, 2)]:
        yield Case(
            fused, f"{name}, width {width}, k = {k}", partial(aggregation, name, width, k), 4, size_of(name)
        )
    yield Case(
        fused, "computers, width 16, k = 2", partial(aggregation, "computers", 16, 2), 4, "large", threads=1
    )
    widths = [("cora", 16), ("pubmed", 3), ("pubmed", 64), ("computers", 41), ("mostly hubs", 170)]
    for name, width in [*widths, ("generated-arxiv", 128), ("generated-reddit", 41)]:
        yield Case(
            "Propagation", f"{name}, width {width}", partial(propagation, name, width), 2, size_of(name)
        )
    yield Case(
        "Propagation", "computers, width 41", partial(propagation, "computers", 41), 2, "large", threads=1
    )
    for name in ("pubmed", "generated-arxiv", "generated-reddit"):
        yield Case("Building a `Graph` from shuffled edges", name, partial(building, name), 2, size_of(name))
