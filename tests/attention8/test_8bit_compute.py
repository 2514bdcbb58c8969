"""`compute=` quantizes 16-bit Q and K on the fly."""

import pytest
import torch
from support.attention import attend, batched_qkv, ragged
from support.eight_bit import INT8, KEYS, QUERIES, check_eight_bit, with_garbage
from support.eight_bit_oracle import COMPUTE_NOISE, relative_error
from support.features import keys_in_reach, packed_call, padded_call, random_bias, random_sinks, random_slopes
from support.hooks import random_variant
from support.machine import rounded_rightly_here, rounds_to_fp8, slow_case
from support.oracle import naive_attention
from support.quant_oracle import E4M3
from support.streams import capture
from support.tensors import randn
from support.tolerance import assert_same_bits

import octile


@pytest.fixture(
    params=[(INT8, torch.bfloat16, 128), pytest.param((E4M3, torch.half, 64), marks=rounds_to_fp8)],
    ids=["int8", "e4m3"],
)
def mode(request):
    """The type to compute in, and the inputs' sizes."""
    compute, dtype, dim = request.param
    return compute, {"dtype": rounded_rightly_here(dtype), "dim": dim}


def with_offset(k, size):
    """The same vector is added to every key of a head."""
    return k + size * randn(*k.shape[-2:], dtype=k.dtype)


@pytest.mark.parametrize("offset", [slow_case(0), 30])
def test_error_is_that_of_rounding_q_and_centred_k(backend, mode, offset):
    compute, sizes = mode
    q, k, v = batched_qkv(QUERIES, KEYS, heads=4, kv_heads=2, **sizes)
    k = with_offset(k, offset)
    check_eight_bit(q, k, v, backend, compute=compute)
    error = relative_error(attend(q, k, v, backend, compute=compute)[0], naive_attention(q, k, v).out)
    page_noise = 1.6 if compute == INT8 else 1  # the largest of 128 keys' values, over that of one key's
    assert 0.7 < error / ((1 + page_noise**2) ** 0.5 * COMPUTE_NOISE[compute]) < 1.3


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), slow_case(3, 700), (5, 0), (0, 5)])
def test_lengths_with_shared_batch_entries(backend, mode, queries, keys):
    compute, sizes = mode
    q, k, v = batched_qkv(queries, keys, batch=4, kv_batch=2, heads=1, **sizes)
    check_eight_bit(q, k, v, backend, compute=compute, into=True)


def test_each_token_and_head_has_its_own_scale(backend, mode):
    """A huge query costs the others no precision, and a zero one is no division by zero."""
    compute, sizes = mode
    q, k, v = batched_qkv(20, 150, **sizes)
    q[0, 3] = 0
    check_eight_bit(q, k, v, backend, compute=compute)
    before, _ = attend(q, k, v, backend, compute=compute)
    q[0, 7, 1] *= 1000
    after, _ = attend(q, k, v, backend, compute=compute)
    after[0, 7, 1] = before[0, 7, 1]
    assert_same_bits(after, before)


def test_inputs_are_left_as_they_were(backend, mode):
    compute, sizes = mode
    qkv = batched_qkv(20, 150, **sizes)
    copies = tuple(x.clone() for x in qkv)
    attend(*qkv, backend, compute=compute)
    assert_same_bits(qkv, copies)


def test_offset_with_sinks_and_garbage_in_packed_sequences(backend):
    """The mean counts no key out of reach, and sinks compete with the logits as they were before it came out."""
    (q, k, v), options, _ = packed_call(kv_heads=1)
    k, reached = with_offset(k, 10), keys_in_reach(q, k, **options)
    dirty = q, with_garbage(k, reached), with_garbage(v, reached)
    check_eight_bit(*dirty, backend, compute=INT8, clean=(q, k, v), sinks=random_sinks(2), **options)


def test_neighbouring_sequences_do_not_share_a_mean(backend):
    (q, k, v), options = ragged([9, 70, 50], [9, 70, 50])
    options |= {"compute": INT8, "sinks": random_sinks(2), "window": (77, 0)}
    clean, _ = attend(q, k, v, backend, **options)
    k[:9] = k[79:] = torch.nan
    assert_same_bits(attend(q, k, v, backend, **options)[0][9:79], clean[9:79])


def test_soft_cap_sees_the_offset(backend):
    (q, k, v), options, shape = padded_call(dim=96, kv_batch=2, heads=1)
    options |= {"bias": random_bias(*shape), "alibi": random_slopes(1), "dropout": octile.Dropout(0.3, 7)}
    check_eight_bit(q, with_offset(k, 1), v, backend, compute=INT8, softcap=2.0, skip_short=9, **options)


def test_score_hook_sees_the_offset(fastest_backend):
    q, k, v = batched_qkv(20, 150)
    check_eight_bit(q, with_offset(k, 1), v, fastest_backend, compute=INT8, variant=random_variant(1, ["score"]))


def test_graph_reads_new_values(gpu_backend, mode):
    compute, sizes = mode
    q, k, v = batched_qkv(140, 300, **sizes)
    graph, result = capture(lambda: octile.attention(q, k, v, compute=compute, return_lse=True, backend=gpu_backend))
    q.normal_()
    k.copy_(with_offset(k, 30))
    graph.replay()
    assert_same_bits(result, attend(q, k, v, gpu_backend, compute=compute))
