"""Causal masks and sliding windows."""

import pytest
from support.attention import attend, batched_qkv, both_alignments, check_attention, ragged


@pytest.mark.parametrize(("queries", "keys"), [(1, 200), (70, 300), (300, 70), (257, 257)])
def test_causal_from_the_top_left(backend, queries, keys):
    check_attention(*batched_qkv(queries, keys, heads=1), backend, causal=True, align="top_left")


@both_alignments
@pytest.mark.parametrize(("queries", "keys"), [(140, 400), (400, 140)])
@pytest.mark.parametrize("window", [(0, 0), (5, 3), (63, 64), (128, 127), (200, 0), (None, 9), (9, None)], ids=str)
def test_window(backend, window, queries, keys, align):
    check_attention(*batched_qkv(queries, keys, heads=1), backend, window=window, align=align)


@pytest.mark.parametrize("window", [(None, None), (-1, -1), (-7, 4), (4, -7)], ids=str)
def test_negative_bound_is_unlimited(backend, window):
    check_attention(*batched_qkv(40, 70), backend, window=window)


@pytest.mark.parametrize("window", [(2**31 - 1, 2**31 - 1), (2**32 + 1, 3), (3, 2**40)], ids=str)
def test_huge_bound_does_not_wrap(backend, window):
    check_attention(*batched_qkv(40, 70), backend, window=window)


@pytest.mark.parametrize("right", [0, 9, -1, None])
def test_causal_sets_the_right_bound_to_zero(backend, right):
    check_attention(*batched_qkv(40, 70), backend, causal=True, window=(20, right))


@both_alignments
@pytest.mark.parametrize("mask", [{"causal": True}, {"window": (30, 10)}], ids=["causal", "window"])
def test_each_sequence_has_its_own_diagonal(backend, mask, align):
    qkv, seqs = ragged([1, 150, 20, 140], [200, 150, 170, 5], heads=1)
    check_attention(*qkv, backend, align=align, **mask, **seqs)


def test_a_hidden_key_with_a_huge_score_does_not_swamp_the_rest(backend):
    q, k, v = batched_qkv(40, 40)
    k[:, -1] = 100
    check_attention(q.abs(), k, v, backend, causal=True)


def test_alignment_alone_masks_nothing(backend):
    qkv = batched_qkv(40, 70)
    assert attend(*qkv, backend, align="top_left")[0].equal(attend(*qkv, backend)[0])
