"""The soft cap, and the order in which a score's terms apply."""

import math

import pytest
import torch
from support.attention import attend, batched_qkv, check_attention, one_hot_values
from support.features import packed_call, random_bias
from support.tolerance import assert_near, assert_same_bits


def test_two_keys(backend):
    q, k, v = one_hot_values(1, 2)
    q[0, 0, 0, 0], k[0, :, 0, 0] = 8, torch.tensor([0, 3])  # the scores are 0 and 3
    out, lse = attend(q, k, v, backend, softcap=2.0)
    weight = math.exp(2 * math.tanh(3 / 2))
    assert_near(out[0, 0, 0, :2], [1 / (1 + weight), weight / (1 + weight)])
    assert_near(lse, math.log(1 + weight))


@pytest.mark.parametrize("softcap", [0.5, 3, 50.0])
def test_caps(backend, softcap):
    check_attention(*batched_qkv(140, 270), backend, softcap=softcap)


@pytest.mark.parametrize("scale", [0.4, 0.0, -0.3])
def test_hidden_keys_are_not_capped_back_into_view(backend, scale):
    qkv, options, _ = packed_call(heads=1)
    check_attention(*qkv, backend, softcap=2.0, scale=scale, **options)


@pytest.mark.parametrize("key", [-32, 32])
def test_huge_scores_saturate(backend, key):
    q, k, v = batched_qkv(5, 150)
    k[:, ::2], k[:, 1::2] = key, 2 * key
    out, lse = attend(q.fill_(64), k, v, backend, softcap=30.0)
    assert_near(out, v.float().mean(1, keepdim=True))
    assert_near(lse, math.copysign(30, key) + math.log(150))


@pytest.mark.parametrize("softcap", [2.0, 50.0, 1e4])
def test_fp32_keeps_its_precision_however_far_below_the_cap(general_backend, softcap):
    check_attention(*batched_qkv(40, 70, dim=32, dtype=torch.float32), general_backend, softcap=softcap)


def test_zero_is_off(backend):
    qkv = batched_qkv(20, 70)
    assert_same_bits(attend(*qkv, backend, softcap=0), attend(*qkv, backend))


def test_bias_alibi_and_sinks_are_not_capped(backend, device):
    q, k, v = one_hot_values(2, 2)
    q[..., 0], k[..., 0] = 100, 100  # every score is capped to 1
    bias, one = random_bias(2, 2), torch.ones(1, device=device)
    bias[:] = torch.tensor([4, 2])
    out, lse = attend(q, k, v, backend, softcap=1.0, bias=bias, alibi=3 * one, sinks=4 * one)
    logits = torch.tensor([[1 + 4, 1 + 2 - 3, 4], [1 + 4 - 3, 1 + 2, 4.0]])
    assert_near(out[0, :, 0, :2], logits.softmax(1)[:, :2])
    assert_near(lse[0, 0], logits.logsumexp(1))
