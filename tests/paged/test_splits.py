"""`splits` changes only rounding, results repeat, and with one split a sequence ignores the rest of its batch."""

import pytest
from support.attention import assert_attention, attend, back_to_back, batched_qkv, ragged
from support.guards import poisoned_allocations
from support.machine import slow_case, too_slow_to_interpret
from support.paged import CHUNK, filled, mixed_batch, packed_queries
from support.paged_features import score_terms
from support.paged_stores import FP16, both_widths
from support.tensors import randn
from support.tolerance import assert_same_bits

import octile

# The largest leaves most splits without a key.
each_count = pytest.mark.parametrize("splits", [slow_case(1), slow_case(2), 3, slow_case(50)])


@each_count
@pytest.mark.parametrize("queries", [1, 70])
def test_batched(backend, splits, queries):
    qkv = batched_qkv(queries, 300, heads=2, kv_heads=1)
    assert_attention(attend(*qkv, backend, causal=True, splits=splits), *qkv, causal=True)


@each_count
def test_packed(backend, splits):
    qkv, seqs = ragged([1, 40, 0, 2], [300, 140, 9, 0], heads=2, kv_heads=1)
    assert_attention(attend(*qkv, backend, causal=True, splits=splits, **seqs), *qkv, causal=True, **seqs)


@too_slow_to_interpret
def test_many_queries_with_a_window_and_sinks(fastest_backend):
    qkv, terms = batched_qkv(200, 300, batch=2), score_terms(2, (2, 2, 200, 300))
    assert_attention(attend(*qkv, fastest_backend, splits=3, **terms), *qkv, **terms)


@pytest.mark.parametrize("splits", [slow_case(1), 2])
def test_packed_attention(backend, splits):
    qkv, seqs = randn(150, 3, 1, 64), back_to_back([140, 0, 10])
    with poisoned_allocations():
        result = octile.packed_attention(qkv, seqs, causal=True, splits=splits, return_lse=True, backend=backend)
    assert_attention(result, *qkv.unbind(1), q_seqs=seqs, causal=True)


@each_count
@both_widths
@pytest.mark.parametrize("queries", [1, slow_case(CHUNK)])
def test_paged(backend, store, splits, queries):
    filled(store, [300, 0, 17]).check(store.random_q(3, queries), backend, splits=splits, into=True)


@too_slow_to_interpret
@each_count
def test_mixed_batch(backend, splits):
    paged, q, q_seqs = mixed_batch(FP16, heads=2)
    paged.check(q, backend, q_seqs=q_seqs, splits=splits)


@both_widths
@pytest.mark.parametrize("splits", [None, slow_case(3)])
def test_repeated_calls(backend, store, splits):
    paged, q = filled(store, [300, 17]), store.random_q(2, 1)
    assert_same_bits(paged.attend(q, backend, splits=splits), paged.attend(q, backend, splits=splits))


@both_widths
def test_with_one_split_a_sequence_ignores_its_batch_and_its_tables_width(backend, store):
    paged, q = filled(store, [17, 150, 300]), store.random_q(3, 1, heads=2)
    out, lse = paged.attend(q, backend, splits=1)
    alone = paged._replace(table=paged.table[1:2, :10], lengths=paged.lengths[1:2])
    assert_same_bits(alone.attend(q[1:2], backend, splits=1), (out[1:2], lse[1:2]))


def test_with_one_split_a_sequence_decodes_alike_beside_prefill(backend):
    paged, (q, q_seqs) = filled(FP16, [150, 70]), packed_queries(FP16, [1, 70], heads=2)
    out, lse = paged.attend(q, backend, q_seqs=q_seqs, splits=1)
    alone = paged._replace(table=paged.table[:1], lengths=paged.lengths[:1])
    q_seqs = octile.Sequences(q_seqs.starts[:2], max_length=1)
    assert_same_bits(alone.attend(q[:1], backend, q_seqs=q_seqs, splits=1), (out[:1], lse[:, :1]))


def test_with_one_split_a_dense_entry_ignores_its_batch(backend):
    qkv = batched_qkv(1, 300, batch=3, heads=1)
    out, lse = attend(*qkv, backend, causal=True, splits=1)
    assert_same_bits(attend(*(x[1:2] for x in qkv), backend, causal=True, splits=1), (out[1:2], lse[1:2]))
