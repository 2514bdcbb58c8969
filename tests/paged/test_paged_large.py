"""Sizes that only a GPU reaches: full grids, long contexts, and caches beyond 32-bit offsets."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv
from support.guards import bits
from support.paged import CHUNK, filled, packed_queries
from support.paged_stores import E4M3_BY_TOKEN, FP16, both_widths
from support.tensors import indices, spread_over
from support.tolerance import assert_near, assert_same_bits

import octile


def random_lengths(count, longest):
    return torch.randint(-longest // 8, longest, (count,)).clamp(min=0).tolist()


@both_widths
@pytest.mark.parametrize("window", [None, (300, 0)], ids=str)
def test_a_ragged_batch_that_fills_the_gpu(gpu_backend, store, window):
    lengths = random_lengths(40, 600)
    lengths[25] = 2_500
    paged, q = filled(store, lengths, kv_heads=4), store.random_q(40, 1, heads=8)
    paged.check(q, gpu_backend, window=window)
    first = paged.attend(q, gpu_backend, window=window)
    for _ in range(20):
        assert_same_bits(paged.attend(q, gpu_backend, window=window), first)


@pytest.mark.parametrize("batch", [30, 60, 120, 250, 500])
def test_one_long_sequence_however_many_heads_are_joined_together(gpu_backend, batch):
    lengths = random_lengths(batch, 30)
    lengths[7] = 2_000
    filled(FP16, lengths).check(FP16.random_q(batch, 1, heads=10), gpu_backend)


@both_widths
def test_a_mixed_batch_that_fills_the_gpu(gpu_backend, store):
    q_lengths = [length if length % 3 == 0 else length % 18 for length in random_lengths(60, 500)]
    q, q_seqs = packed_queries(store, q_lengths, heads=8)
    filled(store, random_lengths(60, 1500), kv_heads=4).check(q, gpu_backend, q_seqs=q_seqs)


def test_more_sequences_than_a_grids_side(gpu_backend):
    """Each sequence has one key, which is therefore its result."""
    batch = 66_000
    paged = filled(FP16, [1] * batch, page_size=1)
    out, _ = paged.attend(FP16.random_q(batch, 1), gpu_backend)
    assert_near(out, paged.v[:, :1].repeat_interleave(2, 2))


def test_more_dense_heads_than_a_grids_side(gpu_backend):
    qkv = batched_qkv(1, 65, batch=260, heads=256)
    result = attend(*qkv, gpu_backend, causal=True)
    assert result[0].isfinite().all()
    assert_attention([x[::37] for x in result], *(x[::37] for x in qkv), causal=True)


@pytest.mark.parametrize("splits", [None, 1])
def test_fp8_sums_of_one_sign_at_128k_keys(gpu_backend, splits):
    k, v = E4M3_BY_TOKEN.random_kv(1, 131_072)
    bits(v.data).bitwise_and_(0x7F)
    filled(E4M3_BY_TOKEN, [131_072], kv=(k, v)).check(E4M3_BY_TOKEN.random_q(1, 1), gpu_backend, splits=splits)


def at_the_end_of(buffer, store, small):
    """A cache that fills the buffer and whose last pages are `small`'s, and the first of those."""
    page = small.k[0].numel()
    halves = buffer.view(small.k.dtype).view(-1, 2, page)
    tensors = [halves[:, half].unflatten(1, x.shape[1:]) for half, x in enumerate((small.k, small.v))]
    first = len(halves) - len(small.k)
    tensors[0][first:], tensors[1][first:] = small.k, small.v
    if store.by_token:
        tensors += [torch.nn.functional.pad(x, (16 * first, 0)) for x in (small.k_scale, small.v_scale)]
    return store.wrap(*tensors), first


@both_widths
def test_a_cache_of_more_than_4_gib(gpu_backend, store, huge_buffer):
    paged = filled(store)
    huge, first = at_the_end_of(huge_buffer, store, paged.cache)
    for queries in (1, CHUNK):
        paged._replace(cache=huge, table=paged.table + first).check(store.random_q(4, queries), gpu_backend)

    k, v, slots = store.random_q(3, heads=2), store.random_q(3, heads=2), indices([40, 0, 17])
    paged.cache.write(k, v, slots)
    huge.write(k, v, slots + 16 * first)
    assert_same_bits((huge.k[first:], huge.v[first:]), (paged.cache.k, paged.cache.v))


@pytest.mark.parametrize("axis", [0, 2], ids=["pages", "heads"])
def test_strides_that_reach_past_32_bits(gpu_backend, axis, huge_buffer):
    paged = filled(FP16, kv_heads=4)
    cache = octile.PagedCache(
        *spread_over(huge_buffer, torch.cat((paged.cache.k, paged.cache.v), -1), axis).chunk(2, -1)
    )
    for queries in (1, CHUNK):
        paged._replace(cache=cache).check(FP16.random_q(4, queries), gpu_backend)


def test_dense_keys_past_32_bits(gpu_backend, huge_buffer):
    q, k, v = batched_qkv(1, 300, heads=4, kv_heads=2)
    far = spread_over(huge_buffer, torch.cat((k, v), -1), 1).chunk(2, -1)
    assert_attention(attend(q, *far, gpu_backend, causal=True), q, k, v, causal=True)
