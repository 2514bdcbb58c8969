"""skip_short treats the rows of short sequences as those of none, for another kernel to fill in."""

import pytest
import torch
from support.attention import attend, batched_qkv, check_both_kinds_of_output, guarded_outputs, ragged
from support.features import padded_call, random_sinks
from support.guards import is_poison
from support.tolerance import assert_same_bits

import octile


def test_only_sequences_of_at_most_n_queries_are_left_alone(backend):
    (q, k, v), seqs = ragged([1, 4, 5, 3, 6], [50, 4, 1, 70, 9])
    out, lse = (guarded.tensor for guarded in guarded_outputs(q, v))
    octile.attention(q, k, v, skip_short=4, out=out, lse_out=lse, backend=backend, **seqs)
    left_alone = [True] * (1 + 4) + [False] * 5 + [True] * 3 + [False] * 6
    assert is_poison(out).flatten(1).all(1).tolist() == left_alone
    assert is_poison(lse).all(0).tolist() == left_alone


def test_the_rest_keep_their_bits_whatever_the_skipped_hold(backend):
    qkv, seqs = ragged([1, 140, 2], [70, 150, 9])
    whole_out, whole_lse = attend(*qkv, backend, **seqs)
    q, k, v = qkv
    q[:1] = q[141:] = k[:70] = v[:70] = k[220:] = v[220:] = torch.nan
    out, lse = attend(*qkv, backend, skip_short=2, **seqs)
    assert_same_bits((out[1:141], lse[:, 1:141]), (whole_out[1:141], whole_lse[:, 1:141]))
    assert (out[[0, 141, 142]] == 0).all()


@pytest.mark.parametrize("skip_short", [9, 139, 140, 2**40])
def test_skipped_rows_have_no_sink(backend, skip_short):
    qkv, options, _ = padded_call(heads=1)
    check_both_kinds_of_output(qkv, backend, skip_short=skip_short, sinks=random_sinks(1), **options)


@pytest.mark.parametrize("queries", [4, 5])
def test_batch_without_sequences(backend, queries):
    check_both_kinds_of_output(batched_qkv(queries, 70, batch=2), backend, skip_short=4)
