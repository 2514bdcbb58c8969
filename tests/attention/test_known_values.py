"""Results that are worked out by hand or come from PyTorch, with no oracle between."""

import math

import pytest
import torch
from support.attention import attend, batched_qkv, one_hot_values
from support.oracle import as_bhsd
from support.tolerance import assert_near
from torch.nn.functional import scaled_dot_product_attention


def test_two_keys(backend):
    q, k, v = (x.zero_() for x in batched_qkv(1, 2, heads=1))
    q[0, 0, 0, 0], k[0, 1, 0, 0] = 2, 4  # the scores are 0 and 2 · 4 / √64 = 1
    v[0, 0], v[0, 1] = 1, 2
    out, lse = attend(q, k, v, backend)
    assert_near(out, (1 + 2 * math.e) / (1 + math.e))
    assert_near(lse, math.log(1 + math.e))


@pytest.mark.parametrize("queries", [6, 1], ids=["prefill", "decode"])
def test_window_edge(backend, queries):
    out, lse = attend(*one_hot_values(queries, 6), backend, window=(3, 0))
    assert_near(out[0, -1, 0, :6], [0, 0, 0.25, 0.25, 0.25, 0.25])
    assert_near(lse[0, 0, -1], math.log(4))


@pytest.mark.parametrize(
    ("align", "weights"),
    [("bottom_right", [[1 / 3, 1 / 3, 1 / 3, 0], [1 / 4] * 4]), ("top_left", [[1, 0, 0, 0], [1 / 2, 1 / 2, 0, 0]])],
)
def test_causal_alignment(backend, align, weights):
    out, _ = attend(*one_hot_values(2, 4), backend, causal=True, align=align)
    assert_near(out[0, :, 0, :4], weights)


def test_rows_that_see_no_key_are_zero(backend):
    q, k, v = batched_qkv(34, 1)
    out, lse = attend(q, k, v, backend, causal=True)
    assert (out[:, :33] == 0).all()
    assert lse[..., :33].isneginf().all()
    assert_near(out[:, 33], v[:, 0])


@pytest.mark.parametrize("key", [-32, 32])
def test_huge_equal_scores_give_the_mean_of_v(backend, key):
    q, k, v = batched_qkv(5, 150, dim=128)
    out, lse = attend(q.fill_(64), k.fill_(key), v, backend)
    assert_near(out, v.float().mean(1, keepdim=True))
    torch.testing.assert_close(lse, torch.full_like(lse, 64 * key * math.sqrt(128) + math.log(150)))


@pytest.mark.parametrize("strong", [0, 140, 299])
def test_one_overwhelming_key_gives_its_value(backend, strong):
    q, k, v = batched_qkv(3, 300)
    k[:, strong] = 30
    out, lse = attend(q.fill_(1), k, v, backend)
    assert_near(out, v[:, strong, None])
    assert_near(lse, 240)


def test_many_weak_keys_still_count(backend):
    q, k, v = (x.zero_() for x in batched_qkv(1, 8193, heads=1))
    q[0, 0, 0, 0], k[0, 0, 0, 0] = 8, 8  # the first key scores 8, the rest 0
    out, lse = attend(q, k, v.fill_(1), backend)
    assert_near(out, 1)
    assert_near(lse, math.log(math.exp(8) + 8192))


@pytest.mark.parametrize("causal", [False, True])
def test_equals_sdpa(backend, causal):
    qkv = batched_qkv(70, 150, heads=4, kv_heads=2)
    out, _ = attend(*qkv, backend, causal=causal, align="top_left")
    expected = scaled_dot_product_attention(*(as_bhsd(x).cpu().float() for x in qkv), is_causal=causal, enable_gqa=True)
    assert_near(as_bhsd(out), expected)
