"""Values that break attention kernels, through every entry point."""

import math

import pytest
import torch
from attention8.test_8bit_probabilities import with_logits
from pitfalls.entry_points import each_entry, encoder, has, random_qkv
from support.attention import assert_attention, batched_qkv, check_both_kinds_of_output, one_hot_values, ragged
from support.eight_bit import all_three
from support.eight_bit_oracle import relative_error
from support.gemm_oracle import real_values
from support.guards import bits
from support.machine import DEVICE, too_slow_to_interpret
from support.oracle import naive_attention
from support.paged import filled, packed_queries
from support.paged_stores import FP16
from support.quant_oracle import E4M3
from support.tensors import indices
from support.tolerance import assert_near, assert_same_bits

import octile


@each_entry("cross")
def test_causal_rows_before_the_only_key(backend, entry):
    q, k, v = random_qkv(entry, 34, 1)
    out, lse = entry(q, k, v, backend, causal=True)
    assert (out[:, :33] == 0).all()
    assert lse[..., :33].isneginf().all()
    assert_near(out[:, 33], v[:, 0])


@each_entry("bias")
def test_rows_that_a_mask_leaves_empty(backend, entry):
    mask = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).tril(-3)
    qkv = random_qkv(entry, 8, 8)
    assert_attention(entry(*qkv, backend, bias=mask), *qkv, bias=mask)


@each_entry()
def test_very_low_scores_give_the_mean_of_v(backend, entry):
    q, k, v = random_qkv(entry, 8, 8)
    out, _ = entry(q.fill_(64), k.fill_(-64), v, backend, causal=True)  # every score is −32,768
    assert_near(out[:, -1], v.float().mean(1))


@each_entry("bias")
def test_lowest_float_as_a_mask(fastest_backend, entry):
    queries = 136 if entry is encoder else 2
    q, k, v = random_qkv(entry, queries, 136)
    bias = torch.zeros(queries, 136, device=DEVICE)
    bias[0] = bias[:, :128] = torch.finfo(bias.dtype).min
    out, lse = entry(q, k, v, fastest_backend, bias=bias)
    assert out.isfinite().all()
    assert not lse.isnan().any()
    assert_attention((out[:, 1:], lse[..., 1:]), q[:, 1:], k[:, 128:], v[:, 128:])


@each_entry()
def test_window_edge(backend, entry):
    out, lse = entry(*one_hot_values(6, 6), backend, window=(3, 0))
    assert_near(out[0, -1, 0, :6], [0, 0, 0.25, 0.25, 0.25, 0.25])
    assert_near(lse[0, 0, -1], math.log(4))


@pytest.mark.parametrize("splits", [1, 3], ids=["prefill", "decode"])
def test_sequences_with_queries_and_no_keys(backend, splits):
    q_lengths, k_lengths = [1, 2, 1, 2], [0, 2, 0, 2]
    qkv, seqs = ragged(q_lengths, k_lengths, heads=1)
    check_both_kinds_of_output(qkv, backend, **seqs, causal=True, splits=splits)
    q, q_seqs = packed_queries(FP16, q_lengths, heads=1)
    filled(FP16, k_lengths, kv_heads=1).check(q, backend, q_seqs=q_seqs, splits=splits)


@each_entry("lengths")
def test_empty_sequences_and_garbage_past_the_end_of_the_others(backend, entry):
    q, k, v = random_qkv(entry, 2, 24, batch=4)
    lengths = indices([0, 17, 0, 2])
    unused = torch.arange(24, device=DEVICE)[:, None, None] >= lengths[:, None, None, None]
    result = entry(q, *(x.masked_fill(unused, torch.nan) for x in (k, v)), backend, lengths=lengths, causal=True)
    assert_attention(result, q, k, v, k_seqs=octile.Sequences(None, lengths), causal=True)


@each_entry("cross")
def test_no_queries(backend, entry):
    out, lse = entry(*random_qkv(entry, 0, 2), backend)
    assert (out.shape, lse.shape) == ((1, 0, 1, 64), (1, 1, 0))


@each_entry()
def test_no_batch(backend, entry):
    out, lse = entry(*(x[:0] for x in batched_qkv(2, 2, heads=1)), backend)
    assert (out.shape, lse.shape) == ((0, 2, 1, 64), (0, 1, 2))


@pytest.mark.parametrize("dim", [40, 72, 80, 96, 160])
@each_entry("heads", always=("dense decode", "encoder"))
def test_odd_head_sizes(fastest_backend, entry, dim):
    qkv = random_qkv(entry, 7, 7, heads=2, dim=dim)
    assert_attention(entry(*qkv, fastest_backend, causal=True), *qkv, causal=True)


@each_entry("cross", "codes")
@too_slow_to_interpret
def test_weak_fp8_probabilities_do_not_underflow(backend, entry):
    qkv = with_logits([8] + [0] * 8192, E4M3, values=1)
    out, _ = entry(*qkv, backend, scale=1.0)
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.02, rtol=0)


@each_entry("cross", "codes")
def test_fp8_sums_of_one_sign(gpu_backend, entry):
    heads, dim = (2, 128) if has(entry, "heads") else (1, 64)

    def error(keys):
        q, k, v = all_three(E4M3, "tensor", (dim, dim)).batched(4, keys, batch=2, heads=heads)
        bits(v.data).bitwise_and_(0x7F)
        return relative_error(entry(q, k, v, gpu_backend)[0], naive_attention(*map(real_values, (q, k, v))).out)

    assert error(2**17) <= 2 * max(error(2**12), 2**-9)  # which is the output's rounding


@each_entry("cross", "codes")
def test_scales_of_k_and_v_reach_the_result(fastest_backend, entry):
    """The logits are 0 and ln 2, so that even fp8 holds the weights, and the values are 4 and 10."""
    q, k, v = batched_qkv(1, 2, heads=1)
    k[:, 0], k[:, 1], v[:, 0], v[:, 1] = 0, 4, 8, 20
    k, v = octile.Quantized(k.to(E4M3), 0.25), octile.Quantized(v.to(E4M3), 0.5)
    out, lse = entry(q.fill_(1), k, v, fastest_backend, scale=math.log(2) / 64)
    assert_near(out / 8, 1)
    assert_near(lse, math.log(3))


@each_entry("quant")
def test_codes_of_a_row_of_zeros_and_of_values_that_would_truncate(fastest_backend, entry):
    """Each query sees its own key alone, so it quantizes that key's value."""
    q, k, v = (x.zero_() for x in batched_qkv(2, 2, heads=1))
    v[0, 1, 0, :3] = v.new_tensor([127, 0.9, -0.9])
    out, _ = entry(q, k, v, fastest_backend, window=(0, 0), quant=octile.Quant(torch.int8))
    assert out.data[0].tolist() == [[0] * 64, [127, 1, -1] + [0] * 61]
    assert (out.scale.isfinite() & (out.scale > 0)).all()


@each_entry("dropout")
def test_each_call_without_a_seed_drops_other_weights(fastest_backend, entry):
    qkv, results = one_hot_values(8, 8), []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(tuple(entry(*qkv, fastest_backend, dropout=octile.Dropout(0.5))[0] for _ in range(2)))
    assert not torch.equal(*results[0])
    assert_same_bits(*results)
