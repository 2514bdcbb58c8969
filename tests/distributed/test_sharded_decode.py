"""Every rank gets attention over the keys of all ranks."""

import pytest
import torch
from support.attention import assert_attention, batched_qkv, ragged
from support.eight_bit_oracle import assert_expected
from support.features import random_sinks
from support.guards import bits, poisoned_allocations
from support.machine import BACKENDS
from support.paged import filled
from support.paged_stores import FP16, both_widths
from support.ranks import GROUPS, NCCL, assert_same_on_every_rank, on_groups, place
from support.streams import capture
from support.tolerance import assert_same_bits

import octile
from octile.distributed import merge_ranks, sharded_decode

# For each rank, the keys that it holds of each sequence. The third sequence has none, and nor has the third rank.
HELD = [[150, 0, 0, 17], [33, 70, 0, 1], [0, 0, 0, 0], [2, 16, 0, 129]]


def cache_and_shard(store, group):
    rank, size = place(group)
    whole = filled(store, [sum(counts) for counts in zip(*HELD[:size], strict=True)])
    firsts = [sum(held[b] for held in HELD[:rank]) for b in range(4)]
    keys = torch.tensor(firsts)[:, None] + torch.arange(max(2, *HELD[rank]))
    own = torch.arange(4)[:, None], keys.clamp(max=whole.k.shape[1] - 1)
    kv = [octile.Quantized(x.data[own], x.scale[own]) if store.scales else x[own] for x in (whole.k, whole.v)]
    with torch.random.fork_rng():  # each rank draws another number of pages
        return whole, filled(store, HELD[rank], kv=kv)


def decode(q, shard, group, **options):
    with poisoned_allocations():
        return sharded_decode(q, shard.cache, shard.table, shard.lengths, group=group, **options)


@on_groups(*GROUPS, *NCCL)
@both_widths
def test_uneven_and_empty_shards(group, store):
    (whole, shard), q = cache_and_shard(store, group), store.random_q(4, 1)
    with torch.inference_mode():
        out, lse = decode(q, shard, group, causal=True, return_lse=True)
    assert_expected((out, lse), whole.expected(q, BACKENDS[-1], q.dtype))
    assert_same_on_every_rank(bits(out), group)
    assert_same_bits(decode(q, shard, group, causal=True), out)


def test_options_reach_every_rank_and_sinks_count_once(group):
    (whole, shard), q = cache_and_shard(FP16, group), FP16.random_q(4, 3)
    options = {"scale": 0.3, "softcap": 4.0, "sinks": random_sinks(4), "causal": False}
    out, lse = decode(q.transpose(1, 2), shard, group, layout="bhsd", splits=2, return_lse=True, **options)
    assert_expected((out.transpose(1, 2), lse), whole.expected(q, BACKENDS[-1], q.dtype, **options))


def test_quantized_output(group):
    (whole, shard), q, quant = cache_and_shard(FP16, group), FP16.random_q(4, 1), octile.Quant(torch.int8, group=64)
    result = decode(q, shard, group, causal=True, quant=quant, return_lse=True)
    assert_expected(result, whole.expected(q, BACKENDS[-1], None), quant)


def test_speculative_tokens_are_masked_on_the_rank_that_holds_them(group):
    rank, size = place(group)
    q, k, v = batched_qkv(3, 80 * size, heads=3)  # neither the output nor the LSE fills whole vectors
    own = (x[:, 80 * rank : 80 * (rank + 1)] for x in (k, v))
    part = octile.attention(q, *own, causal=rank == size - 1, return_lse=True)
    assert_attention(merge_ranks(*part, group=group), q, k, v, causal=True)


def test_packed_parts(group):
    rank, size = place(group)
    (q, k, v), options = ragged([2, 0, 30], [20 * size, 0, 30 * size])
    k_seqs = octile.Sequences(options["k_seqs"].starts // size)
    part = octile.attention(q, k[rank::size], v[rank::size], q_seqs=options["q_seqs"], k_seqs=k_seqs, return_lse=True)
    assert_attention(merge_ranks(*part, group=group), q, k, v, **options)


def test_an_empty_batch(group):
    out, lse = merge_ranks(*octile.attention(*batched_qkv(0, 5), return_lse=True), group=group)
    assert (out.shape, lse.shape) == ((1, 0, 2, 64), (1, 2, 0))


@on_groups("2 ranks")
def test_inputs_that_need_gradients_run_forward_only(group):
    out = decode(FP16.random_q(4, 1).requires_grad_(), cache_and_shard(FP16, group)[1], group, causal=True)
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()


@on_groups(*NCCL)
def test_under_nccl_a_step_is_captured_and_replayed_with_new_lengths(group):
    (_, shard), q = cache_and_shard(FP16, group), FP16.random_q(4, 1)

    def step():
        return sharded_decode(q, shard.cache, shard.table, shard.lengths, group=group, causal=True)

    graph, out = capture(step)
    for _ in range(2):
        shard.lengths.floor_divide_(2)
        graph.replay()
        assert_same_bits(out, step())
