"""ALiBi: a penalty on each key's distance from the diagonal."""

import pytest
import torch
from support.attention import attend, batched_qkv, both_alignments, check_attention, one_hot_values
from support.features import each_ragged_call, random_slopes, sequence_count
from support.tolerance import assert_near


@pytest.mark.parametrize(
    ("align", "weights"), [("bottom_right", [[2, 4, 2], [1, 2, 4]]), ("top_left", [[4, 2, 1], [2, 4, 2]])]
)
def test_each_step_from_the_diagonal_halves_the_weight(backend, device, align, weights):
    slopes, weights = torch.full((1,), 2.0, device=device).log(), torch.tensor(weights) / 4
    out, lse = attend(*one_hot_values(2, 3), backend, alibi=slopes, align=align)
    assert_near(out[0, :, 0, :3], weights / weights.sum(1, keepdim=True))
    assert_near(lse[0, 0], weights.sum(1).log())


@both_alignments
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (140, 270), (200, 70)])
def test_a_slope_for_each_head(backend, queries, keys, causal, align):
    qkv = batched_qkv(queries, keys, kv_heads=1)
    check_attention(*qkv, backend, alibi=random_slopes(2), causal=causal, align=align)


@both_alignments
def test_a_slope_for_each_entry_and_head(backend, align):
    qkv = batched_qkv(20, 150, batch=3, kv_batch=1, heads=3)
    check_attention(*qkv, backend, alibi=random_slopes(3, 3).T, align=align)


@both_alignments
@each_ragged_call
def test_distances_count_from_each_sequences_diagonal(backend, ragged_call, align):
    qkv, options, _ = ragged_call()
    check_attention(*qkv, backend, alibi=random_slopes(sequence_count(qkv, options), 2), align=align, **options)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_steep_flat_and_negative_slopes(backend, device, causal):
    slopes = torch.tensor([8, 0, -0.25], device=device)
    check_attention(*batched_qkv(20, 300, heads=3), backend, alibi=slopes, causal=causal)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_near_keys_keep_their_precision_late_in_a_long_sequence(gpu_backend, device, causal):
    slopes = torch.tensor([0.84, 2**-8], device=device)
    check_attention(*batched_qkv(20, 100_000, kv_heads=1), gpu_backend, alibi=slopes, causal=causal)


def test_slopes_may_be_16_bit(general_backend):
    check_attention(*batched_qkv(20, 150), general_backend, alibi=random_slopes(2).half())
