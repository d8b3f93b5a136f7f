"""Differentiable graph operations. Each has a compiled kernel and a plain-torch twin."""

from calkit.ops.activation import activate
from calkit.ops.aggregation import gated_aggregate
from calkit.ops.attention import edge_softmax, sampled_product
from calkit.ops.pairs import pair_paths, pair_products
from calkit.ops.products import Term, linear, product_sum, propagate
from calkit.ops.routing import route

__all__ = [
    "Term",
    "activate",
    "edge_softmax",
    "gated_aggregate",
    "linear",
    "pair_paths",
    "pair_products",
    "product_sum",
    "propagate",
    "route",
    "sampled_product",
]
