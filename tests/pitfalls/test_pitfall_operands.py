"""Layouts, offsets, graphs and devices that break kernels, for every tensor of calls that take more than Q, K and V.

Each call is held against itself on compact tensors, and its own tests hold that against an oracle.
"""

from functools import partial

import pytest
import torch
from pitfalls.calls import WRITING_CALLS, each_call, mapped, weight_from_codes
from pitfalls.test_pitfall_memory import REPEATS
from support.common_calls import tensors_in
from support.guards import poisoned_allocations
from support.machine import thorough_to_interpret
from support.streams import capture, repeat_side_by_side
from support.tensors import misaligned, spread_over, with_row_pitch
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

from octile import Quantized

pytestmark = [pytest.mark.kernels, *thorough_to_interpret]


def outcome(call):
    """What a call returns or, if that is nothing, the tensors that it may have written."""
    with poisoned_allocations():
        return tensors_in(call()) or tensors_in(call)


def assert_outcome(call, expected):
    """Another layout may take another kernel, which rounds otherwise. A wrong address is off by far more."""
    for found, wanted in zip(outcome(call), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert ((found.double() - wanted.double()).abs() <= 0.04 * wanted.double().abs().amax(-1, keepdim=True)).all()


def with_odd_pitch(x):
    return with_row_pitch(x, x.shape[-1] + 3) if x.is_floating_point() and x.ndim > 1 else misaligned(x, 3)


def in_a_fused_buffer(x):
    return torch.stack((x, x), -2)[..., 1, :] if x.ndim > 1 else x


def with_stride_0(x):
    """Lists and tables keep their values, and so do the matrices whose rows are not contiguous."""
    if x.ndim < 2 or not x.is_floating_point() or x.stride(-1) != 1:
        return x
    return x.narrow(int(len(x) == 1), 0, 1).expand_as(x)


@each_call()
def test_each_layout_in_turn(make):
    repeating = [] if make in WRITING_CALLS else [with_stride_0]
    for layout in (torch.clone, in_a_fused_buffer, *repeating, lambda x: misaligned(x, 1), with_odd_pitch, torch.clone):
        for _ in range(REPEATS):
            call = mapped(make(), layout)
            assert_outcome(call, outcome(mapped(call, torch.clone)))  # a clone is compact


@each_call()
def test_offsets_past_32_bits(make, huge_buffer):
    """One axis of one tensor at a time. A 4-bit weight's own tensors are spread too, as a huge stack's would be."""

    def copied(x, chosen=None, axis=None):
        return spread_over(huge_buffer.view(x.dtype), x, axis) if x is chosen else x.clone()

    call = make()
    expected = outcome(mapped(call, copied))
    for tensor in tensors_in(call):
        for axis in (axis for axis, size in enumerate(tensor.shape[:-1]) if size > 1):
            assert_outcome(mapped(call, partial(copied, chosen=tensor, axis=axis), in_weights=True), expected)


@pytest.mark.thorough
@pytest.mark.usefixtures("_forget_compiled_functions")
@each_call(but=WRITING_CALLS)
def test_compiled_on_a_transposed_view(make):
    call = make()
    first, *others = call.args

    def results(x):
        result = call.func(x.transpose(0, -2), *others, **call.keywords)
        return (result.data, result.scale) if isinstance(result, Quantized) else (result,)

    assert_same_as_eager(compiled(results), results, first.transpose(0, -2).contiguous())


@pytest.mark.gpu
@each_call(but=(*WRITING_CALLS, weight_from_codes))
def test_two_graphs_replay_at_once_on_two_streams(make):
    calls = make(), make()
    graphs, results = zip(*map(capture, calls), strict=True)
    repeat_side_by_side([graph.replay for graph in graphs], 200)
    assert_same_bits(tensors_in(results), tensors_in([call() for call in calls]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_call()
def test_a_device_that_is_not_current(make):
    call = make()
    found = outcome(mapped(call, lambda x: x.to("cuda:1"), in_weights=True))
    assert {x.device.index for x in found} == {1}
    assert_same_bits(tuple(x.to("cuda:0") for x in found), outcome(call))
