"""Sizes that only a GPU reaches: full work queues, grid limits, 64-bit offsets and long contexts."""

import pytest
import torch
from support.attention import (
    assert_attention,
    attend,
    back_to_back,
    batched_qkv,
    check_attention,
    packed_qkv,
    ragged,
    sequences,
)
from support.features import guarded_record, random_bias, random_sinks, random_slopes
from support.philox import dropout_bytes
from support.tensors import column_major, spread_over
from support.tolerance import assert_same_bits

import octile


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (150, 20)}], ids=str)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 128)], ids=str)
def test_many_tiles_for_each_multiprocessor(gpu_backend, dtype, dim, mask):
    qkv = batched_qkv(650, 390, batch=12, heads=16, kv_heads=4, dim=dim, dtype=dtype)
    check_attention(*qkv, gpu_backend, **mask)


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (150, 20), "align": "top_left"}], ids=str)
def test_many_ragged_tiles_with_empty_ones_between(gpu_backend, mask):
    q_lengths, k_lengths = torch.randint(-150, 700, (2, 70)).clamp(min=0).tolist()
    qkv, seqs = ragged(q_lengths, k_lengths, heads=8, kv_heads=2)
    check_attention(*qkv, gpu_backend, **mask, **seqs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bool], ids=["added", "mask"])
def test_many_ragged_tiles_with_a_bias(gpu_backend, dtype):
    q_lengths, k_lengths = torch.randint(-150, 700, (2, 40)).clamp(min=0).tolist()
    qkv, seqs = ragged(q_lengths, k_lengths, heads=8, kv_heads=2)
    check_attention(*qkv, gpu_backend, bias=random_bias(8, sum(q_lengths), 700, dtype=dtype), window=(400, 0), **seqs)


def test_many_tiles_each_with_its_own_slope_and_sink(gpu_backend):
    terms = {"bias": random_bias(12, 1, 650, 390), "alibi": random_slopes(12, 16), "sinks": random_sinks(16)}
    check_attention(*batched_qkv(650, 390, batch=12, heads=16), gpu_backend, softcap=5.0, **terms)


def test_many_tiles_each_with_its_own_hooked_query(gpu_backend):
    variant = pytest.importorskip("support.hooks").random_variant(12, ["query"])
    check_attention(*batched_qkv(650, 200, batch=12, heads=16), gpu_backend, variant=variant)


@pytest.mark.parametrize(("dim", "v_dim", "causal"), [(96, 96, True), (192, 128, False), (256, 256, True)])
def test_many_tiles_of_other_head_sizes(gpu_backend, dim, v_dim, causal):
    qkv = batched_qkv(650, 700, batch=6, heads=16, kv_heads=4, dim=dim, v_dim=v_dim)
    check_attention(*qkv, gpu_backend, causal=causal)


def test_many_padded_tiles(gpu_backend):
    q_seqs, k_seqs = (sequences(lengths=row) for row in torch.randint(-100, 501, (2, 50)).clamp(min=0).tolist())
    check_attention(*batched_qkv(500, 500, batch=50, heads=8), gpu_backend, q_seqs=q_seqs, k_seqs=k_seqs, causal=True)


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (300, 256), (1, 66_000)])
def test_grid_limits(gpu_backend, batch, heads):
    check_attention(*batched_qkv(2, 3, batch=batch, heads=heads), gpu_backend)


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_dropout_counts_entries_and_heads_past_16_bits(gpu_backend, batch, heads):
    dropout = octile.Dropout(0.3, 7, record=guarded_record(batch, heads, 2, 3).tensor)
    check_attention(*batched_qkv(2, 3, batch=batch, heads=heads), gpu_backend, dropout=dropout)


def test_more_packed_sequences_than_a_grid_axis_holds(gpu_backend):
    count = 66_000
    qkv = batched_qkv(2, 2, batch=count, heads=1)
    out, lse = attend(*(x.flatten(0, 1) for x in qkv), gpu_backend, q_seqs=back_to_back([2] * count))
    assert_attention((out.view(count, 2, 1, 64), lse.view(count, 1, 2)), *qkv)


def spread_side_by_side(buffer, tensors, axis):
    pitch = 2**18
    return [spread_over(buffer[index * pitch : -(3 - index) * pitch], x, axis) for index, x in enumerate(tensors)]


# With two batch entries the stride itself passes 2³¹; on the other axes only its products do.
each_axis = pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "rows", "heads"])


@each_axis
def test_input_offsets_past_32_bits(gpu_backend, huge_buffer, axis):
    qkv = batched_qkv(260, 260, batch=2, heads=3)
    assert_attention(attend(*spread_side_by_side(huge_buffer, qkv, axis), gpu_backend), *qkv)


@each_axis
def test_output_offsets_past_32_bits(gpu_backend, huge_buffer, axis):
    q, k, v = batched_qkv(260, 260, batch=2, heads=3)
    out = spread_over(huge_buffer, torch.full_like(q, torch.nan), axis)
    assert_attention(attend(q, k, v, gpu_backend, out=out), q, k, v)


each_axis_of_a_bias = pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "rows", "columns"])


@each_axis_of_a_bias
@pytest.mark.parametrize("dtype", [torch.float16, torch.bool], ids=["added", "mask"])
def test_bias_offsets_past_32_bits(gpu_backend, huge_buffer, dtype, axis):
    qkv, bias = batched_qkv(260, 272, batch=2, heads=3), random_bias(2, 3, 260, 272, dtype=dtype)
    result = attend(*qkv, gpu_backend, bias=spread_over(huge_buffer.view(dtype), bias, axis))
    assert_attention(result, *qkv, bias=bias)


@each_axis_of_a_bias
def test_record_offsets_past_32_bits(gpu_backend, huge_buffer, axis):
    record = spread_over(huge_buffer.view(torch.uint8), guarded_record(2, 3, 260, 272).tensor, axis)
    attend(*batched_qkv(260, 272, batch=2, heads=3), gpu_backend, dropout=octile.Dropout(0.3, 7, record=record))
    assert_same_bits(record.cpu(), dropout_bytes(7, 0, [0, 1], 3, 260, 272))


def test_column_major_offsets_past_32_bits(gpu_backend, huge_buffer):
    q, k, v = batched_qkv(260, 272, batch=2, heads=3)
    spread_v = spread_over(huge_buffer, v.movedim(1, 3), 2).movedim(3, 1)
    assert_attention(attend(q, k, spread_v, gpu_backend), q, k, v)


def test_sequence_start_past_32_bits(gpu_backend, huge_buffer):
    qkv, seqs = packed_qkv(260, 260), back_to_back([250, 10])
    result = attend(*spread_side_by_side(huge_buffer, qkv, 0), gpu_backend, q_seqs=seqs)
    assert_attention(result, *qkv, q_seqs=seqs)


def attend_and_measure(q, k, v, backend, **options):
    """The result, and the most bytes that the call held beyond it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out, lse = attend(q, k, v, backend, **options)
    return (out, lse), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes - lse.nbytes


@pytest.mark.parametrize("tokens", [16_384, 160_000])
def test_long_context_needs_only_a_few_extra_kilobytes(gpu_backend, tokens):
    q, k, v = batched_qkv(tokens, tokens, kv_heads=1)
    (out, lse), extra_bytes = attend_and_measure(q, k, v, gpu_backend, causal=True)
    assert extra_bytes <= 16 * 1024
    assert_attention((out[:, -40:], lse[..., -40:]), q[:, -40:], k, v, causal=True)


def test_long_packed_views_are_not_copied(gpu_backend):
    qkv = torch.stack(packed_qkv(160_000, 160_000), dim=1).unbind(1)
    _, extra_bytes = attend_and_measure(*qkv, gpu_backend, q_seqs=back_to_back([1000] * 160), causal=True)
    assert extra_bytes <= 16 * 1024


UNCOPIED = {
    "bias of each pair": lambda q, k, v: ((q, k, v), {"bias": random_bias(2048, 2048)}),
    "mask of each key": lambda q, k, v: ((q, k, v), {"bias": random_bias(4, 1, 1, 2048, dtype=torch.bool)}),
    "transposed bias": lambda q, k, v: ((q, k, v), {"bias": random_bias(2048, 2048).T}),
    "fp32 bias": lambda q, k, v: ((q, k, v), {"bias": random_bias(2048, 2048, dtype=torch.float32)}),
    "dropout": lambda q, k, v: ((q, k, v), {"dropout": octile.Dropout(0.3, 7)}),
    "column-major v": lambda q, k, v: ((q, k, column_major(v)), {}),
    "shared k and v": lambda q, k, v: ((q, k[:2], v[:2]), {}),
    "head size between tiles": lambda q, k, v: ([x[..., :40] for x in (q, k, v)], {"causal": True}),
}


@pytest.mark.parametrize("case", UNCOPIED)
def test_nothing_is_expanded_or_copied(gpu_backend, case):
    qkv, options = UNCOPIED[case](*batched_qkv(2048, 2048, batch=4))
    _, extra_bytes = attend_and_measure(*qkv, gpu_backend, **options)
    assert extra_bytes <= 16 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("terms", [False, True], ids=["plain", "with terms"])
def test_reference_never_holds_the_score_matrix(terms):
    tokens = 16_384
    options = {"bias": random_bias(tokens), "alibi": random_slopes(1), "softcap": 5.0} if terms else {}
    _, extra_bytes = attend_and_measure(*batched_qkv(tokens, tokens, heads=1), "reference", **options)
    assert extra_bytes < tokens * tokens  # a quarter of the matrix in fp32
