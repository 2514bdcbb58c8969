"""Which rows hold which sequence: packed tensors, effective lengths, padded starts and left padding."""

import pytest
import torch
from support.attention import (
    back_to_back,
    batched_qkv,
    check_attention,
    check_both_kinds_of_output,
    packed_qkv,
    ragged,
    sequences,
)
from support.machine import too_slow_to_interpret
from support.tensors import indices

import octile


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [
        ([150], [70]),
        ([1, 129, 64, 7], [300, 129, 1, 128]),
        ([1, 2, 1, 2], [0, 2, 0, 2]),
        ([0, 0, 5, 0, 9, 0], [4, 0, 5, 7, 3, 0]),
        ([3, 4], [0, 0]),
        ([0, 0], [3, 4]),
        ([], []),
    ],
    ids=["one", "ragged", "some without keys", "some without queries", "no keys", "no queries", "no sequences"],
)
def test_packed(backend, q_lengths, k_lengths, causal):
    qkv, seqs = ragged(q_lengths, k_lengths, kv_heads=1)
    check_both_kinds_of_output(qkv, backend, causal=causal, **seqs)


def test_packed_keys_default_to_the_queries_sequences(backend):
    check_attention(*packed_qkv(100, 100), backend, q_seqs=back_to_back([30, 1, 69]))


def test_packed_tensors_ignore_the_layout(backend):
    check_attention(*packed_qkv(100, 100), backend, q_seqs=back_to_back([30, 70]), layout="bhsd")


@pytest.mark.parametrize("starts", [[7, 20, 50], [200, 200], [5]], ids=str)
def test_packed_rows_before_the_first_sequence_and_after_the_last(backend, starts):
    check_both_kinds_of_output(packed_qkv(300, 300), backend, q_seqs=sequences(starts))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_packed_with_gaps(backend, index_dtype):
    q_seqs = sequences([3, 160, 170, 180, 400], [130, 0, 10, 1], index_dtype)
    k_seqs = sequences([0, 200, 210, 250, 300], [150, 5, 0, 50], index_dtype)
    check_both_kinds_of_output(packed_qkv(410, 300), backend, q_seqs=q_seqs, k_seqs=k_seqs, causal=True)


def test_index_tensors_of_mixed_width(backend):
    seqs = {"q_seqs": back_to_back([9, 70], torch.int64), "k_seqs": back_to_back([40, 3], torch.int32)}
    check_attention(*packed_qkv(79, 43), backend, **seqs)


def test_index_tensors_that_are_views(backend):
    table = indices([[-1, -1], [0, 9], [10, 25], [40, -1]])
    seqs = octile.Sequences(starts=table[1:, 0], lengths=table[1:3, 1])
    check_attention(*packed_qkv(40, 40), backend, q_seqs=seqs, causal=True)


def test_one_length_expanded_over_the_batch(backend):
    check_attention(*batched_qkv(9, 40, batch=3), backend, k_seqs=octile.Sequences(lengths=indices([17]).expand(3)))


@pytest.mark.parametrize("count", [33, pytest.param(1100, marks=too_slow_to_interpret)])
def test_many_sequences(backend, count):
    q_lengths, k_lengths = torch.randint(0, 12, (2, count)).tolist()
    q_lengths[-1] = k_lengths[-1] = 140
    qkv, seqs = ragged(q_lengths, k_lengths, heads=1)
    check_attention(*qkv, backend, causal=True, **seqs)


@pytest.mark.parametrize("max_length", [1, 270, 10**6])
def test_max_length_is_only_a_hint(backend, max_length):
    seqs = octile.Sequences(indices([0, 270, 300]), max_length=max_length)
    check_attention(*packed_qkv(300, 300, heads=1), backend, q_seqs=seqs)


@pytest.mark.parametrize(
    ("q_rows", "k_rows"),
    [
        ({"lengths": [150, 0, 9, 70]}, {"lengths": [200, 30, 0, 65]}),
        ({"starts": [0, 150, 141, 3]}, {"starts": [0, 30, 200, 131]}),
        (
            {"starts": [0, 9, 140, 3], "lengths": [150, 0, 9, 130]},
            {"starts": [1, 0, 77, 131], "lengths": [199, 4, 0, 69]},
        ),
    ],
    ids=["right padding", "left padding", "both"],
)
def test_batched_padding(backend, q_rows, k_rows):
    seqs = {"q_seqs": sequences(**q_rows), "k_seqs": sequences(**k_rows)}
    check_both_kinds_of_output(batched_qkv(150, 200, batch=4, heads=1), backend, causal=True, **seqs)


def test_batched_padding_with_heads_before_rows(backend):
    qkv = [x.transpose(1, 2).contiguous() for x in batched_qkv(40, 40, batch=2, heads=3)]
    seqs = sequences([5, 0], [30, 11])
    check_both_kinds_of_output(qkv, backend, layout="bhsd", q_seqs=seqs, k_seqs=seqs, window=(7, 2))


def test_batched_keys_do_not_default_to_the_queries_sequences(backend):
    check_attention(*batched_qkv(40, 40, batch=2), backend, q_seqs=sequences(lengths=[9, 30]))


def test_shared_keys_have_a_length_for_each_query_entry(backend):
    qkv = batched_qkv(9, 140, batch=4, kv_batch=2)
    check_attention(*qkv, backend, k_seqs=sequences(lengths=[140, 3, 0, 70]))


def test_sequences_with_nothing_given_cover_every_row(backend):
    check_attention(*batched_qkv(9, 40, batch=2), backend, q_seqs=octile.Sequences(), k_seqs=octile.Sequences())
