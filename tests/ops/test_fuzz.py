"""Spoils one argument of a valid call at a time. The call may work or raise; it must never crash."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from twins import random_csr

import calkit
from calkit import ops
from calkit.ops.backend import extension
from calkit.ops.sparse_product import native_handle


def valid_calls():
    torch.manual_seed(0)
    matrix = random_csr(6, 5)
    unscaled = calkit.Csr(matrix.offsets, matrix.indices, 5)

    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    mixture = [leaf(5, 12), leaf(3, 4, 2), leaf(3, 2), torch.randint(3, (6, 2)), leaf(6, 2)]
    terms = [ops.Term(leaf(6, 3), leaf(3, 4), (1,)), ops.Term(matrix, leaf(5, 8))]
    return [
        (ops.propagate, [matrix, leaf(5, 7)], {}),
        (ops.linear, [leaf(6, 3), leaf(3, 5), leaf(5)], {}),
        (ops.product_sum, [terms, leaf(8), 8], {}),
        (ops.activate, [leaf(6, 5), leaf(5)], {"dropout": 0.5}),
        (ops.gated_aggregate, [matrix, *mixture], {"first": 0, "dropout": 0.5}),
        (ops.route, [leaf(6, 8), 2, torch.randn(4, 6)], {}),
        (ops.edge_softmax, [unscaled, leaf(6, 2), leaf(5, 2), leaf(5, 8)], {"dropout": 0.5}),
        (ops.sampled_product, [matrix, leaf(6, 3), leaf(5, 3)], {}),
    ]


def spoiled_tensors(tensor):
    yield from (None, tensor[None], tensor.flatten(), tensor.to("meta"), tensor.to_sparse())
    yield from (tensor.to(dtype) for dtype in (torch.float64, torch.float16, torch.int32, torch.int64))
    for axis, size in enumerate(tensor.shape):
        yield from (tensor.narrow(axis, 0, length).clone() for length in (0, size - 1))
        yield torch.cat([tensor, tensor], axis)
        yield tensor.narrow(axis, 0, 1).clone().expand(tensor.shape)
    extremes = (torch.nan, torch.inf, -torch.inf) if tensor.is_floating_point() else (-1, 2**62, -(2**63))
    yield from (torch.full_like(tensor, value) for value in extremes)


def spoiled(value):
    if isinstance(value, torch.Tensor):
        return spoiled_tensors(value.detach())
    if isinstance(value, calkit.Csr):
        return [None, value.T, random_csr(0, 5), random_csr(6, 0), random_csr(7, 5)]
    if isinstance(value, extension.module.Csr):
        return [None, *(native_handle(random_csr(*shape)) for shape in ((0, 5), (6, 0), (7, 5), (6, 7)))]
    if isinstance(value, float):
        return [-1.0, 1.0, torch.nan]
    return [-1, 0, value + 1, 2**31 - 1, 2**62] if type(value) is int else []


def variants(arguments):
    leaves, structure = tree_flatten(arguments)
    for index, leaf in enumerate(leaves):
        for value in spoiled(leaf):
            yield tree_unflatten([*leaves[:index], value, *leaves[index + 1 :]], structure)


def forward_and_backward(op, arguments, options):
    outputs = tree_flatten(op(*arguments, **options))[0]
    floats = [output.sum() for output in outputs if getattr(output, "requires_grad", False)]
    if floats:
        sum(floats).backward()


@pytest.mark.parametrize("call", valid_calls(), ids=lambda call: call[0].__name__)
def test_ops_work_or_name_the_bad_argument(call):
    op, *arguments = call
    refused = 0
    for variant in variants(arguments):
        try:
            forward_and_backward(op, *variant)
        except calkit.InputError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("call", valid_calls(), ids=lambda call: call[0].__name__)
def test_the_extension_works_or_raises(call):
    native = extension.module
    with mock.patch.object(extension, "module", mock.Mock(wraps=native)) as spy:
        forward_and_backward(*call)
    kernel_calls = [(name, arguments) for name, arguments, _ in spy.method_calls if name != "Csr"]
    assert kernel_calls
    for name, (*arguments, launch) in kernel_calls:
        for variant in variants(arguments):
            with contextlib.suppress(ValueError, TypeError, AttributeError, RuntimeError):
                getattr(native, name)(*variant, launch)
