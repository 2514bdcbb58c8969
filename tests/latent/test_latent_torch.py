"""A latent cache under opcheck, torch.compile and CUDA graphs, and in a file."""

import pytest
import torch
from paged.test_paged_graphs import assert_replays_rightly
from support.attention import back_to_back
from support.latent import SMALL, VLLM, Format, filled_latent, parts_by_slot, random_lists
from support.machine import DEVICE
from support.operators import assert_operator_passes_opcheck
from support.paged import packed_queries
from support.paged_stores import shuffled
from support.rotary import random_rotary
from support.streams import capture
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def empty_cache(pages, page_size=4):
    return octile.LatentCache.empty(pages, page_size, 48, v_dim=32, rope_dim=16, dtype=torch.int8, device=DEVICE)


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
def test_opcheck_attention(into):
    arguments = randn(2, 1, 4, 48), empty_cache(3), indices([[0, 1], [2, -1]]), indices([7, 2])
    options = {"indices": random_lists((2, 1), 7, 5), "out": randn(2, 1, 4, 32) if into else None}
    assert_operator_passes_opcheck(lambda: octile.paged_attention(*arguments, backend="reference", **options))


def test_opcheck_write():
    options = {"rotary": random_rotary(3, 16), "q": randn(3, 2, 48), "backend": "reference"}
    assert_operator_passes_opcheck(lambda: empty_cache(3).write(randn(3, 48), indices([5, -1, 0]), **options))


def in_656_bytes(rows):
    codes, scale, rope = rows.split((512, 16, 128), 2)
    return octile.LatentCache(codes.view(VLLM.dtype), scale=scale.view(torch.float32), rope=rope.view(torch.bfloat16))


def test_compile_a_write_to_views_that_are_taken_inside():
    def write(rows, kv, slots):
        in_656_bytes(rows).write(kv, slots)

    actual, expected = (torch.zeros(4, 4, 656, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    arguments = randn(3, 576), indices([5, 0, 9])
    compiled(write)(actual, *arguments)
    write(expected, *arguments)
    assert expected.any()
    assert_same_bits(actual, expected)


def test_one_graph_serves_any_sizes_with_the_cache_built_inside():
    def function(q, rows, table, lengths, named):
        return octile.paged_attention(
            q, in_656_bytes(rows), table, lengths, indices=named, causal=True, return_lse=True
        )

    fast = compiled(function)
    for lengths, entries, stance in [([17, 60, 9], 11, "default"), ([70, 3, 150, 1, 0], 30, "fail_on_recompile")]:
        paged = filled_latent(VLLM, lengths)
        rows = torch.cat([part.view(torch.uint8) for part in parts_by_slot(paged.cache)], 2)
        arguments = VLLM.random_q(len(lengths), 2), rows, paged.table, paged.lengths
        with torch.compiler.set_stance(stance):
            assert_same_as_eager(fast, function, *arguments, random_lists((len(lengths), 2), 60, entries))


@pytest.mark.parametrize("static", [False, True])
def test_compile_a_step_that_writes_and_then_reads(static):
    def step(kv, q, cache, slots, cos, sin):
        cache.write(kv, slots, rotary=octile.Rotary(cos, sin), q=q)
        return octile.paged_attention(q[:, None], cache, slots[:, None], torch.ones_like(slots))

    def results(function, kv, q, *arguments):
        q, cache = q.clone(), empty_cache(9, page_size=1)
        if static:
            cache = octile.LatentCache(cache.kv, v_dim=32, scale=torch.tensor(0.03, device=DEVICE), rope=cache.rope)
        return function(kv, q, cache, *arguments), q, *parts_by_slot(cache)

    fast, rotary = compiled(step), random_rotary(11, 16)
    for tokens in (3, 5):
        arguments = randn(tokens, 48), randn(tokens, 4, 48), shuffled(9)[:tokens].int(), rotary.cos, rotary.sin
        assert_same_bits(results(fast, *arguments), results(step, *arguments))


def test_a_cache_is_saved_and_moved_whole(tmp_path):
    cache = empty_cache(2)
    cache.write(randn(8, 48), torch.arange(8, device=DEVICE))
    torch.save(cache, tmp_path / "cache.pt")
    loaded = torch.load(tmp_path / "cache.pt", weights_only=False)
    assert_same_bits(tuple(parts_by_slot(loaded)), tuple(parts_by_slot(cache)))
    moved = cache.to("meta")
    assert (type(moved), moved.v_dim) == (octile.LatentCache, 32)
    assert [part.is_meta for part in parts_by_slot(moved)] == [True] * 3


@pytest.mark.gpu
def test_captured_at_one_key_and_replayed_at_50k():
    paged, q = filled_latent(Format(), [50_000, 300]), Format().random_q(2, 1, heads=8)
    paged.lengths.fill_(1)
    graph, result = capture(lambda: paged.run(q, return_lse=True))
    for lengths in ([50_000, 300], [0, 0], [17, 299]):
        paged.lengths.copy_(indices(lengths))
        assert_replays_rightly(graph, result, paged, q, "portable")


@pytest.mark.gpu
def test_a_replay_reads_new_indices_and_a_new_mix():
    paged, (q, q_seqs) = filled_latent(SMALL, [900, 400, 300]), packed_queries(SMALL, [1, 1, 98])
    options = {"q_seqs": q_seqs, "indices": random_lists((100,), 900, 200)}
    graph, result = capture(lambda: paged.run(q, return_lse=True, **options))
    for lengths in ([60, 39, 1], [1, 16, 2], [0, 0, 0]):
        q_seqs.starts.copy_(back_to_back(lengths).starts)
        options["indices"].copy_(random_lists((100,), 900, 200))
        assert_replays_rightly(graph, result, paged, q, "portable", **options)
