"""Sinks: a logit for each head that takes its share of the softmax and has no value."""

import math

import pytest
import torch
from support.attention import attend, batched_qkv, check_attention, check_both_kinds_of_output, one_hot_values
from support.features import each_ragged_call, random_sinks
from support.tolerance import assert_near


def test_sink_takes_its_share_and_is_not_scaled(backend, device):
    sinks = torch.tensor([2.0, 6.0], device=device).log()
    out, lse = attend(*one_hot_values(1, 2, heads=2), backend, sinks=sinks, causal=True, scale=0.01)
    assert_near(out[0, 0, :, :2], [[1 / 4, 1 / 4], [1 / 8, 1 / 8]])
    assert_near(lse[0, :, 0], [math.log(4), math.log(8)])


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (140, 270), (200, 70)])
def test_a_sink_for_each_query_head(backend, queries, keys):
    qkv = batched_qkv(queries, keys, heads=4, kv_heads=2)
    check_attention(*qkv, backend, sinks=random_sinks(8)[::2], causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(34, 1), (300, 1), (5, 0)])
def test_rows_that_see_no_key_give_zero_and_the_sinks_logit(backend, device, queries, keys):
    sinks = torch.tensor([1.5, -200, -torch.inf], device=device)
    out, lse = attend(*batched_qkv(queries, keys, heads=3), backend, sinks=sinks, causal=True)
    assert (out[:, : queries - keys] == 0).all()
    assert_near(lse[0, :, : queries - keys], sinks[:, None])


def test_sinks_far_from_the_scores(backend, device):
    sinks = torch.tensor([-torch.inf, -1e4, 15, 1e4], device=device)
    check_attention(*batched_qkv(70, 50, heads=4), backend, sinks=sinks, causal=True)


@each_ragged_call
def test_rows_of_no_sequence_have_no_sink(backend, ragged_call):
    qkv, options, _ = ragged_call()
    check_both_kinds_of_output(qkv, backend, sinks=random_sinks(2), **options)


def test_sinks_may_be_16_bit(general_backend):
    check_attention(*batched_qkv(20, 70), general_backend, sinks=random_sinks(2).half(), causal=True)
