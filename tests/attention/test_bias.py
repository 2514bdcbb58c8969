"""Additive biases and bool masks."""

import itertools
import math

import pytest
import torch
from support.attention import (
    assert_attention,
    attend,
    batched_qkv,
    check_attention,
    check_both_kinds_of_output,
    one_hot_values,
)
from support.features import each_ragged_call, packed_call, random_bias, scores_in_band
from support.guards import amid_poison
from support.oracle import as_bhsd
from support.tensors import column_major, misaligned, with_aligned_rows
from support.tolerance import assert_near, assert_same_bits
from torch.nn.functional import scaled_dot_product_attention

added_and_masking = pytest.mark.parametrize("dtype", [torch.float16, torch.bool], ids=["added", "mask"])
FULL = (2, 3, 20, 144)
BROADCAST = [*itertools.product(*((size, 1) for size in FULL)), *(FULL[axis:] for axis in range(1, 5))]


def test_bias_is_added_after_the_scale(backend):
    bias = random_bias(2, 3)
    bias[0], bias[1] = torch.tensor([1, 2, 5]).log(), torch.tensor([0, -torch.inf, 0])
    out, lse = attend(*one_hot_values(2, 3), backend, bias=bias, scale=0.01)
    assert_near(out[0, :, 0, :3], [[1 / 8, 2 / 8, 5 / 8], [1 / 2, 0, 1 / 2]])
    assert_near(lse[0, 0], [math.log(8), math.log(2)])


def test_true_means_keep(backend, device):
    mask = with_aligned_rows(torch.tensor([[True, False, True], [False, True, False]], device=device))
    out, lse = attend(*one_hot_values(2, 3), backend, bias=mask)
    assert_near(out[0, :, 0, :3], [[1 / 2, 0, 1 / 2], [0, 1, 0]])
    assert_near(lse[0, 0], [math.log(2), 0])


@added_and_masking
def test_equals_sdpa(backend, dtype):
    qkv, bias = batched_qkv(70, 150), random_bias(2, 70, 150, dtype=dtype)
    attn_mask = bias.cpu() if dtype == torch.bool else bias.cpu().float()
    expected = scaled_dot_product_attention(*(as_bhsd(x).cpu().float() for x in qkv), attn_mask)
    assert_near(as_bhsd(attend(*qkv, backend, bias=bias)[0]), expected)


@added_and_masking
@pytest.mark.parametrize("shape", BROADCAST, ids=str)
def test_broadcasting(backend, shape, dtype):
    check_attention(*batched_qkv(20, 144, batch=2, heads=3), backend, bias=random_bias(*shape, dtype=dtype))


def test_expanded_by_the_caller(backend):
    check_attention(*batched_qkv(20, 144, batch=2, heads=3), backend, bias=random_bias(3, 1, 144).expand(FULL))


@added_and_masking
@pytest.mark.parametrize(("queries", "keys"), [(2, 400), (270, 2), (129, 257)])
def test_lengths(backend, queries, keys, dtype):
    check_attention(*batched_qkv(queries, keys, heads=1), backend, bias=random_bias(queries, keys, dtype=dtype))


@pytest.mark.parametrize(("queries", "keys"), [(1, 150), (150, 1), (1, 1)])
def test_one_query_or_one_key(backend, queries, keys):
    check_attention(*batched_qkv(queries, keys), backend, bias=random_bias(2, queries, keys))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_bias_has_its_own_dtype(backend, dtype):
    bias = random_bias(2, 140, 150, dtype=dtype)
    bias += 30  # where rounding it to q's dtype would show
    check_attention(*batched_qkv(140, 150), backend, bias=bias)


@added_and_masking
@pytest.mark.parametrize("keys", [7, 68, 577])
def test_odd_widths(backend, keys, dtype):
    bias = amid_poison(random_bias(2, 20, keys)) if dtype.is_floating_point else random_bias(2, 20, keys, dtype=dtype)
    check_attention(*batched_qkv(20, keys), backend, bias=bias.contiguous())


STORAGE = {
    "one element in": lambda bias: misaligned(bias, 1),
    "three elements in": lambda bias: misaligned(bias, 3),
    "transposed": lambda bias: column_major(bias, -2),
    "heads innermost": lambda bias: column_major(bias, 0),
    "every other column": lambda bias: bias.repeat_interleave(2, -1)[..., ::2],
}


@added_and_masking
@pytest.mark.parametrize("storage", STORAGE)
def test_any_strides_and_alignment(backend, storage, dtype):
    check_attention(*batched_qkv(70, 144), backend, bias=STORAGE[storage](random_bias(2, 70, 144, dtype=dtype)))


def test_no_result_depends_on_an_earlier_bias(backend):
    qkv, bias = batched_qkv(16, 16), random_bias(2, 16, 16)
    forms = [bias, bias.mT, bias[:, :1], bias[..., :1], bias[:1], misaligned(bias, 1), None]
    for form in forms + forms[::-1]:
        check_attention(*qkv, backend, bias=form)


def test_bias_follows_the_queries_heads_and_batch(backend):
    qkv = batched_qkv(20, 70, batch=4, kv_batch=2, heads=4, kv_heads=2)
    check_attention(*(x.transpose(1, 2) for x in qkv), backend, layout="bhsd", bias=random_bias(4, 4, 20, 70))


@added_and_masking
@each_ragged_call
def test_sequences(backend, ragged_call, dtype):
    qkv, options, shape = ragged_call()
    check_both_kinds_of_output(qkv, backend, bias=random_bias(*shape, dtype=dtype), **options)


@pytest.mark.parametrize("shape", [(200, 213), (1, 200, 300), (2, 1, 213)], ids=str)
def test_packed_bias_broadcasts_and_may_have_columns_to_spare(backend, shape):
    qkv, options, _ = packed_call()
    check_attention(*qkv, backend, bias=random_bias(*shape), **options)


@each_ragged_call
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf], ids=str)
def test_garbage_outside_the_sequences_and_the_window(backend, ragged_call, garbage):
    (q, k, v), options, shape = ragged_call(heads=1)
    bias = random_bias(*shape)
    clean = attend(q, k, v, backend, bias=bias, **options)
    bias[~scores_in_band(q, k, shape, **options)] = garbage
    assert_same_bits(attend(q, k, v, backend, bias=bias, **options), clean)


@added_and_masking
def test_rows_and_whole_tiles_that_are_hidden(backend, dtype):
    qkv, bias = batched_qkv(20, 400), random_bias(20, 400, dtype=dtype)
    hidden = False if dtype == torch.bool else -torch.inf
    bias[3] = bias[4, :390] = bias[5, 10:] = bias[6, 100:300] = hidden
    out, lse = attend(*qkv, backend, bias=bias)
    assert_attention((out, lse), *qkv, bias=bias)
    assert (out[:, 3] == 0).all()
    assert lse[..., 3].isneginf().all()


def test_a_masked_key_with_a_huge_score_does_not_swamp_the_rest(backend):
    (q, k, v), mask = batched_qkv(20, 40), random_bias(20, 40, dtype=torch.bool)
    k[:, 7], mask[:, 7] = 1000, False
    check_attention(q.abs(), k, v, backend, bias=mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_lowest_float_as_a_mask(backend, dtype):
    (q, k, v), bias = batched_qkv(5, 200), random_bias(5, 200, dtype=dtype).zero_()
    bias[:, :128] = bias[4] = torch.finfo(dtype).min
    out, lse = attend(q, k, v, backend, bias=bias)
    assert_attention((out[:, :4], lse[..., :4]), q[:, :4], k[:, 128:], v[:, 128:])
    assert out[:, 4].isfinite().all()
    assert not lse[..., 4].isnan().any()


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_tensors(backend, shape):
    batch, queries, keys = shape
    out, lse = attend(*batched_qkv(queries, keys, batch=batch), backend, bias=random_bias(batch, 2, queries, keys))
    assert out.shape == (batch, queries, 2, 64)
    assert (out == 0).all()
    assert lse.isneginf().all()
