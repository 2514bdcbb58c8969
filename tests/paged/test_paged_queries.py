"""Any number of queries and heads: decode, speculative decoding, chunked prefill, and batches that mix them."""

import pytest
import torch
from support.attention import sequences
from support.machine import slow_case, too_slow_to_interpret
from support.paged import CHUNK, filled, mixed_batch, packed_queries
from support.paged_stores import FP16, both_widths
from support.tolerance import assert_same_bits


@both_widths
@pytest.mark.parametrize("queries", [n if n in (3, 16) else slow_case(n) for n in range(1, 18)])
def test_speculative_queries(backend, store, queries):
    """The queries' own keys straddle a block's edge, and one sequence has fewer keys than queries."""
    filled(store, [130, queries - 1]).check(store.random_q(2, queries), backend)


@pytest.mark.parametrize(("group", "kv_heads"), [(1, 3), (3, 2), (4, 2), (7, 2), slow_case(32, 1)])
@pytest.mark.parametrize("queries", [1, 5, slow_case(16)])
def test_group_sizes(backend, group, kv_heads, queries):
    q = FP16.random_q(2, queries, heads=group * kv_heads)
    filled(FP16, [70, 19], kv_heads=kv_heads).check(q, backend, into=True)


@too_slow_to_interpret
@both_widths
def test_chunks_of_a_prompt(backend, store):
    paged, q = filled(store, [500]), store.random_q(1, 500)
    for start, end in [(0, 130), (130, 131), (131, 256), (256, 500)]:
        paged.lengths[0] = end
        paged.check(q[:, start:end], backend)


@both_widths
@pytest.mark.parametrize("into", [False, slow_case(True)])
def test_mixed_batch(backend, store, into):
    paged, q, q_seqs = mixed_batch(store)
    paged.check(q, backend, q_seqs=q_seqs, into=into)


@pytest.mark.parametrize("into", [slow_case(False), True])
def test_mixed_batch_with_gaps(backend, into):
    paged, q, q_seqs = mixed_batch(FP16, page_size=3, gaps=[20, 1, 3, 0, 15, 2])
    paged.check(q, backend, q_seqs=q_seqs, into=into)


@pytest.mark.parametrize("max_length", [1, slow_case(16), slow_case(17), slow_case(10_000)])
def test_a_wrong_hint_changes_only_rounding(backend, max_length):
    paged, q, q_seqs = mixed_batch(FP16, heads=2, max_length=max_length)
    paged.check(q, backend, q_seqs=q_seqs)


@pytest.mark.parametrize("max_length", [None, 1])
def test_packed_batch_that_only_decodes(backend, max_length):
    q, q_seqs = packed_queries(FP16, [1] * 4, max_length=max_length)
    filled(FP16).check(q, backend, q_seqs=q_seqs)


@pytest.mark.parametrize("into", [False, True])
def test_padded_queries(fastest_backend, into):
    filled(FP16).check(FP16.random_q(4, 4), fastest_backend, q_seqs=sequences([1, 0, 2, 4], [3, 4, 1, 0]), into=into)


@pytest.mark.parametrize("skip_short", [slow_case(1), 2, slow_case(16), slow_case(17), slow_case(70)])
@pytest.mark.parametrize("into", [slow_case(False), True])
def test_skip_short_in_a_mixed_batch(backend, skip_short, into):
    paged, q, q_seqs = mixed_batch(FP16)
    paged.check(q, backend, q_seqs=q_seqs, skip_short=skip_short, into=into)


@pytest.mark.parametrize("skip_short", [1, 2])
@pytest.mark.parametrize("into", [False, True])
def test_skip_short_in_decode(backend, skip_short, into):
    filled(FP16, [70]).check(FP16.random_q(1, 2), backend, skip_short=skip_short, into=into)


@both_widths
def test_empty_sequences(backend, store):
    q, q_seqs = packed_queries(store, [1, 2, 1, 2])
    paged = filled(store, [0, 2, 0, 2])
    paged.check(q, backend, q_seqs=q_seqs)
    paged.lengths.zero_()
    paged.check(store.random_q(4, 1), backend)


@pytest.mark.parametrize("queries", [1, CHUNK])
def test_a_table_without_columns(backend, queries):
    paged = filled(FP16, [0, 0])
    paged._replace(table=paged.table[:, :0]).check(FP16.random_q(2, queries), backend)


@pytest.mark.parametrize(("batch", "queries"), [(0, 1), (4, 0)])
def test_no_queries(backend, batch, queries):
    paged = filled(FP16)
    paged = paged._replace(table=paged.table[:batch], lengths=paged.lengths[:batch])
    out, lse = paged.attend(FP16.random_q(batch, queries), backend)
    assert (out.shape, lse.shape) == ((batch, queries, 4, 64), (batch, 4, queries))


def test_the_result_alone_is_returned_without_return_lse(fastest_backend):
    paged, q = filled(FP16), FP16.random_q(4, 1)
    expected, _ = paged.attend(q, fastest_backend)
    assert_same_bits(paged.run(q, backend=fastest_backend), expected)
    out = torch.empty_like(expected)
    assert paged.run(q, out=out, backend=fastest_backend) is out
