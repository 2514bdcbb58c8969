"""Paged attention, `write` and `rotate` under opcheck and torch.compile."""

import pytest
import torch
from support.eight_bit import INT8
from support.machine import DEVICE
from support.operators import assert_operator_passes_opcheck
from support.paged import filled, packed_queries
from support.paged_stores import FP16, INT8_BY_TOKEN, shuffled
from support.rotary import random_rotary
from support.tensors import indices, randn
from support.tolerance import assert_same_bits
from support.tracing import assert_same_as_eager, compiled

import octile

pytestmark = pytest.mark.usefixtures("_forget_compiled_functions")


def empty_cache(pages, page_size=4):
    return octile.PagedCache.empty(pages, page_size, 2, 64, dtype=INT8, device=DEVICE)


@pytest.mark.parametrize("into", [False, True], ids=["functional", "out"])
def test_opcheck_attention(into):
    q, table, lengths = randn(2, 1, 4, 64), indices([[0, 1], [2, -1]]), indices([7, 2])
    options = {"out": torch.zeros_like(q) if into else None, "backend": "reference"}
    assert_operator_passes_opcheck(lambda: octile.paged_attention(q, empty_cache(3), table, lengths, **options))


def test_opcheck_write():
    k, v, q = (randn(3, 2, 64) for _ in range(3))
    options = {"rotary": random_rotary(3, 64), "q": q, "backend": "reference"}
    assert_operator_passes_opcheck(lambda: empty_cache(3).write(k, v, indices([5, -1, 0]), **options))


def test_opcheck_rotate():
    assert_operator_passes_opcheck(lambda: octile.rotate(randn(3, 2, 64), random_rotary(3, 64), backend="reference"))


def test_compile_with_the_cache_built_inside_and_q_transposed():
    def function(q, table, lengths, *tensors):
        cache = INT8_BY_TOKEN.wrap(*tensors)
        return octile.paged_attention(q.transpose(1, 2), cache, table, lengths, causal=True, return_lse=True)

    fast = compiled(function)
    for lengths, stance in [([17, 60, 9], "default"), ([70, 3, 150, 1, 0], "fail_on_recompile")]:
        _, cache, table, lengths, _, _ = filled(INT8_BY_TOKEN, lengths)
        q = INT8_BY_TOKEN.random_q(len(lengths), 4, heads=1)
        with torch.compiler.set_stance(stance):
            assert_same_as_eager(fast, function, q, table, lengths, cache.k, cache.v, cache.k_scale, cache.v_scale)


def test_compile_a_mixed_batch_with_the_cache_built_outside():
    def function(q, q_seqs, cache, table, lengths):
        return octile.paged_attention(q, cache, table, lengths, q_seqs=q_seqs, causal=True, splits=2, return_lse=True)

    paged = filled(FP16, [70, 33, 9])
    arguments = *packed_queries(FP16, [1, 20, 2]), paged.cache, paged.table, paged.lengths
    assert_same_as_eager(compiled(function), function, *arguments)


def test_compile_a_step_that_writes_and_then_reads():
    def step(qkv, cache, slots, cos, sin):
        q, k, v = qkv.split([4, 2, 2], 1)
        rotary = octile.Rotary(cos, sin)
        turned = octile.rotate(q, rotary)
        cache.write(k, v, slots, rotary=rotary, q=q)
        return turned, octile.paged_attention(q[:, None], cache, slots[:, None], torch.ones_like(slots), causal=True)

    def results(function, qkv, *arguments):
        qkv, cache = qkv.clone(), empty_cache(9, page_size=1)
        return *function(qkv, cache, *arguments), qkv, cache.k, cache.v, cache.k_scale, cache.v_scale

    fast, rotary = compiled(step), random_rotary(11, 64)
    for tokens in (3, 5):
        arguments = randn(tokens, 8, 64), shuffled(9)[:tokens].int(), rotary.cos, rotary.sin
        assert_same_bits(results(fast, *arguments), results(step, *arguments))
