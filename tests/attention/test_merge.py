"""merge_attention: partial results over parts of the keys add up to attention over all of them."""

import math

import pytest
import torch
from support.attention import assert_attention, assert_matches, attend, batched_qkv
from support.features import random_sinks
from support.guards import Guarded, poisoned_allocations
from support.machine import skip_if_inexact_here
from support.oracle import as_bhsd, naive_merge, per_row
from support.tensors import misaligned, randn, spread_over, stored_as
from support.tolerance import assert_same_bits

import octile


def random_parts(count, shape, layout="bshd", dtype=torch.float16):
    outs = [randn(*shape, dtype=dtype) for _ in range(count)]
    lses = [per_row(3 * randn(*shape[:-1], dtype=torch.float32), layout).contiguous() for _ in range(count)]
    return outs, lses


def check_merge(outs, lses, backend, layout="bshd", out=None, sinks=None):
    with poisoned_allocations():
        result = octile.merge_attention(outs, lses, layout=layout, sinks=sinks, out=out, backend=backend)
    assert result[0].dtype == (outs[0] if out is None else out).dtype
    exact, plain = (
        naive_merge(outs, lses, dtype, layout=layout, sinks=sinks) for dtype in (torch.float64, outs[0].dtype)
    )
    assert_matches(result, exact, plain, layout)
    return result


def test_parts_are_weighted_by_their_lse(backend):
    outs, lses = random_parts(2, (1, 3, 2, 64))
    outs, lses = (outs[0].fill_(4), outs[1].fill_(8)), (lses[0].fill_(0), lses[1].fill_(math.log(3)))
    out, lse = octile.merge_attention(outs, lses, backend=backend)
    assert (out == 4 / 4 + 8 * 3 / 4).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(4)))


def test_split_keys_merge_into_the_whole(backend):
    q, k, v = batched_qkv(40, 200, batch=2)
    parts = [
        attend(q, k[:, keys], v[:, keys], backend, out_dtype=torch.float32)
        for keys in (slice(0, 130), slice(130, 130), slice(130, 200))
    ]
    assert_attention(octile.merge_attention(*zip(*parts, strict=True), backend=backend), q, k, v)


def test_sink_joins_the_parts_once(backend):
    (q, k, v), sinks = batched_qkv(40, 200, batch=2), random_sinks(2)
    parts = [
        attend(q, k[:, keys], v[:, keys], backend, out_dtype=torch.float32) for keys in (slice(130), slice(130, 200))
    ]
    assert_attention(
        octile.merge_attention(*zip(*parts, strict=True), sinks=sinks, backend=backend), q, k, v, sinks=sinks
    )


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 9, 4, 64), "bshd"), ((2, 4, 9, 64), "bhsd"), ((9, 4, 64), "bshd")],
    ids=["bshd", "bhsd", "packed"],
)
def test_sinks_far_from_the_parts_and_beside_empty_ones(backend, device, shape, layout):
    outs, lses = random_parts(2, shape, layout)
    for lse in lses:
        lse[..., 3] = -torch.inf
    sinks = torch.tensor([1.5, -torch.inf, -1e4, 1e4], device=device)
    out, _ = check_merge(outs, lses, backend, layout, sinks=sinks)
    assert (as_bhsd(out, layout)[:, :, 3] == 0).all()


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_number_of_parts(backend, count):
    check_merge(*random_parts(count, (2, 37, 3, 64)), backend)


@pytest.mark.parametrize("stacked", [False, True], ids=["lists", "stacked"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 37, 3, 64), "bshd"), ((2, 3, 37, 64), "bhsd"), ((2, 2, 2, 64), "bshd"), ((37, 3, 64), "bshd")],
    ids=["bshd", "bhsd", "equal axes", "packed"],
)
def test_layouts(backend, shape, layout, stacked):
    outs, lses = random_parts(2, shape, layout)
    check_merge(*((torch.stack(outs), torch.stack(lses)) if stacked else (outs, lses)), backend, layout)


@pytest.mark.parametrize("dim", [1, 40, 72, 80, 96, 160, 192, 256, 320, 512])
def test_head_sizes(general_backend, dim):
    check_merge(*random_parts(2, (1, 9, 3, dim)), general_backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dtypes(general_backend, dtype):
    skip_if_inexact_here(dtype)
    check_merge(*random_parts(3, (2, 9, 3, 64), dtype=dtype), general_backend)


def test_empty_parts(backend):
    outs, lses = random_parts(2, (1, 9, 2, 64))
    for out, lse, empty in zip(outs, lses, (slice(0, 6), slice(3, 9)), strict=True):
        out[:, empty], lse[..., empty] = 0, -torch.inf
    out, lse = check_merge(outs, lses, backend)
    assert lse[..., 3:6].isneginf().all()
    assert_same_bits((out[:, :3], out[:, 6:]), (outs[1][:, :3], outs[0][:, 6:]))


@pytest.mark.parametrize("shifts", [(1000, 1000), (-30_000, -30_000), (-500, 500)], ids=str)
def test_lse_far_from_zero(backend, shifts):
    outs, lses = random_parts(2, (1, 9, 2, 64))
    check_merge(outs, [lse + shift for lse, shift in zip(lses, shifts, strict=True)], backend)


@pytest.mark.parametrize("shape", [(0, 5, 2, 64), (2, 0, 2, 64), (0, 2, 64)], ids=str)
def test_no_rows(backend, shape):
    check_merge(*random_parts(2, shape), backend)


def test_each_part_has_its_own_strides(backend):
    outs, lses = random_parts(3, (2, 9, 3, 64))
    outs = [misaligned(outs[0], 1), stored_as(outs[1], (3, 2, 1, 0)), outs[2][:1].expand_as(outs[2])]
    check_merge(outs, [lses[0], stored_as(lses[1], (2, 0, 1)), misaligned(lses[2], 1)], backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_callers_out(backend, dtype):
    out = Guarded((2, 3, 37, 80), dtype, lambda tensor: tensor[..., :64].transpose(1, 2))
    result = check_merge(*random_parts(2, (2, 37, 3, 64)), backend, out=out.tensor)
    assert result[0] is out.tensor
    out.assert_guards_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(66_000, 1, 1, 64), (1, 66_000, 1, 64), (1, 1, 66_000, 64)], ids=str)
def test_grid_limits(shape):
    check_merge(*random_parts(2, shape), None)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["parts", "batch", "rows"])
def test_offsets_past_32_bits(huge_buffer, axis):
    outs, lses = random_parts(3, (3, 40, 2, 64))
    check_merge(spread_over(huge_buffer, torch.stack(outs), axis), torch.stack(lses), None)


def test_a_part_with_an_lse_of_plus_infinity_is_empty(backend):
    """flash-attn 2 marks a row with no keys so."""
    outs, lses = random_parts(3, (1, 4, 2, 64))
    for part, rows in enumerate((slice(0, 2), slice(1, 2), slice(1, 3))):
        lses[part][..., rows] = -math.inf
    marked = [lse.masked_fill(lse == -math.inf, math.inf) for lse in lses]
    out, lse = octile.merge_attention(outs, marked, backend=backend)
    assert_same_bits((out, lse), check_merge(outs, lses, backend))
    assert out[:, 1].eq(0).all()
    assert lse[..., 1].eq(-math.inf).all()
