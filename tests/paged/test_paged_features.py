"""Attention's options over pages, in decode and in batches that mix it with prefill."""

import pytest
import torch
from support.features import random_bias
from support.machine import slow_case
from support.paged import CHUNK, filled, mixed_batch
from support.paged_features import each_feature_set, score_terms
from support.paged_stores import FP16, INT8_BY_TOKEN, both_widths
from support.tolerance import assert_same_bits


@each_feature_set
@pytest.mark.parametrize("splits", [None, slow_case(3)])
def test_decode(backend, features, splits):
    filled(FP16).check(FP16.random_q(4, 3), backend, splits=splits, **features(4, (4, 4, 3, 150)))


@each_feature_set
def test_mixed_batch_over_int8(fastest_backend, features):
    paged, q, q_seqs = mixed_batch(INT8_BY_TOKEN, heads=2)
    paged.check(q, fastest_backend, q_seqs=q_seqs, **features(6, (2, len(q), 150)))


@both_widths
@pytest.mark.parametrize("queries", [1, CHUNK])
@pytest.mark.parametrize("left", [slow_case(0), 21, slow_case(127), slow_case(2**40)])
def test_nothing_before_the_window_is_read(backend, store, queries, left):
    lengths = [300, 45]
    paged = filled(store, lengths, first_keys=[max(0, length - queries - left) for length in lengths])
    paged.check(store.random_q(2, queries), backend, window=(left, 0))


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_window_on_both_sides(fastest_backend, align):
    filled(FP16).check(FP16.random_q(4, 4), fastest_backend, causal=False, window=(1, 2), align=align)


def test_a_sequence_without_keys_has_its_sinks_logit(backend):
    terms = score_terms(4, (4, 4, 3, 150))
    out, lse = filled(FP16).attend(FP16.random_q(4, 3), backend, splits=3, **terms)
    assert not out[1].any()
    torch.testing.assert_close(lse[1], terms["sinks"][:, None].expand(4, 3))


@pytest.mark.parametrize("columns", [150, 151, 1000])
def test_a_bias_needs_only_the_longest_sequences_columns(fastest_backend, columns):
    bias = random_bias(1, 4, 1, columns)
    bias[..., 150:] = torch.nan
    filled(FP16).check(FP16.random_q(4, 1), fastest_backend, bias=bias)


def test_the_lowest_float_masks_whole_splits(fastest_backend):
    paged, q = filled(FP16, [300, 300]), FP16.random_q(2, 1)
    bias = random_bias(2, 4, 1, 300).zero_()
    bias[0, ..., :256] = bias[1] = torch.finfo(bias.dtype).min
    out, _ = paged.attend(q, fastest_backend, bias=bias, splits=3)
    assert out.isfinite().all()
    bias[bias < 0] = -torch.inf
    assert_same_bits(out[0], paged.attend(q, fastest_backend, bias=bias, splits=3)[0][0])
