"""What lies outside a sequence, or before the window of its first query, never reaches a result."""

import pytest
import torch
from support.attention import assert_attention, attend, batched_qkv, check_attention, packed_qkv, ragged, sequences
from support.guards import amid_poison
from support.tensors import with_row_pitch
from support.tolerance import assert_same_bits


@pytest.fixture(params=[torch.nan, torch.inf], ids=str)
def garbage(request):
    return request.param


def check_unread(qkv, q_rows, k_rows, garbage, backend, **options):
    """Garbage in the listed rows gives the same bits as zeros there."""

    def filled_with(value):
        for tensor, rows in zip(qkv, (q_rows, k_rows, k_rows), strict=True):
            for index in rows:
                tensor[index] = value
        return qkv

    clean = attend(*filled_with(0), backend, **options)
    assert_attention(clean, *qkv, **options)
    assert_same_bits(attend(*filled_with(garbage), backend, **options), clean)


def test_gaps_between_packed_sequences(backend, garbage):
    gaps = [slice(0, 3), slice(133, 140), slice(149, 200)]
    seqs = sequences([3, 140, 190], [130, 9])
    check_unread(packed_qkv(200, 200), gaps, gaps, garbage, backend, q_seqs=seqs, causal=True)


def test_left_and_right_padding(backend, garbage):
    padding = [(0, slice(0, 5)), (0, slice(140, None)), (1, slice(0, 131)), (1, slice(134, None))]
    seqs = sequences([5, 131], [135, 3])
    qkv = batched_qkv(160, 160, batch=2, heads=1)
    check_unread(qkv, padding, padding, garbage, backend, q_seqs=seqs, k_seqs=seqs, causal=True)


def test_unused_end_of_a_cache(backend, garbage):
    unused = [(0, slice(17, None)), (1, slice(129, None)), (2, slice(None))]
    check_unread(batched_qkv(2, 300, batch=3), [], unused, garbage, backend, k_seqs=sequences(lengths=[17, 129, 0]))


@pytest.mark.parametrize(("queries", "keys", "left"), [(1, 300, 3), (140, 400, 100), (20, 41, 20), (5, 400, 0)])
def test_keys_before_the_first_window(backend, garbage, queries, keys, left):
    expired = [(0, slice(0, keys - queries - left))]
    check_unread(batched_qkv(queries, keys, heads=1), [], expired, garbage, backend, window=(left, 0))


def test_packed_keys_before_the_first_window(backend, garbage):
    qkv, seqs = ragged([4, 30], [150, 200], heads=1)
    expired = [slice(0, 150 - 4 - 10), slice(150, 350 - 30 - 10)]
    check_unread(qkv, [], expired, garbage, backend, window=(10, 5), **seqs)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_neighbouring_sequences(backend, garbage, causal):
    qkv, seqs = ragged([9, 70, 50], [9, 70, 50])
    clean_out, clean_lse = attend(*qkv, backend, causal=causal, **seqs)
    for tensor in qkv:
        tensor[:9] = tensor[79:] = garbage
    out, lse = attend(*qkv, backend, causal=causal, **seqs)
    assert_same_bits((out[9:79], lse[:, 9:79]), (clean_out[9:79], clean_lse[:, 9:79]))


def test_a_bad_query_spoils_only_its_own_row(backend, garbage):
    q, k, v = batched_qkv(40, 150)
    clean, _ = attend(q, k, v, backend)
    q[0, 7, 1] = garbage
    out, _ = attend(q, k, v, backend)
    out[0, 7, 1] = clean[0, 7, 1]
    assert_same_bits(out, clean)


def test_memory_round_the_tensors(backend):
    check_attention(*map(amid_poison, batched_qkv(33, 45)), backend)


def test_memory_after_each_head(backend):
    qkv = (with_row_pitch(x, 64) for x in batched_qkv(33, 45, dim=40))
    check_attention(*qkv, backend, causal=True)
