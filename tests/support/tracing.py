"""Holding a compiled function against the same one run eagerly."""

import torch

from support.tolerance import assert_same_bits


def compiled(function, compiler="aot_eager"):
    """By default, all the tracing of torch.compile without the slow code generation."""
    return torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)


def describe(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]


def assert_same_as_eager(compiled_function, function, *arguments):
    actual, expected = compiled_function(*arguments), function(*arguments)
    assert describe(actual) == describe(expected)
    assert_same_bits(actual, expected)
