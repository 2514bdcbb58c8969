"""Paged attention on inputs whose results can be worked out by hand."""

import math

import pytest
import torch
from support.machine import DEVICE
from support.paged import CHUNK, filled
from support.paged_stores import FP16, STORES
from support.tensors import indices
from support.tolerance import assert_near

import octile

decode_and_prefill = pytest.mark.parametrize("splits", [None, 1], ids=["decode", "prefill"])


def test_the_table_says_where_each_key_is(backend):
    """Each slot's value is one-hot, so the output shows which slots were read."""
    v = torch.eye(12, 64, dtype=torch.half, device=DEVICE).view(4, 3, 1, 64)
    cache, q = octile.PagedCache(torch.zeros_like(v), v), FP16.random_q(2, 1)
    out = octile.paged_attention(q, cache, indices([[2, 0], [3, -1]]), indices([4, 2]), backend=backend)
    assert_near(out[0, ..., :12], [1 / 4, 0, 0, 0, 0, 0, 1 / 4, 1 / 4, 1 / 4, 0, 0, 0])
    assert_near(out[1, ..., :12], [0] * 9 + [1 / 2, 1 / 2, 0])


@decode_and_prefill
def test_window_edge(backend, splits):
    k, v = FP16.random_kv(1, 6)
    v[:] = torch.eye(6, 64)[:, None]
    paged = filled(FP16, [6], page_size=4, kv=(k, v))
    out, lse = paged.attend(FP16.random_q(1, 1).zero_(), backend, window=(3, 0), splits=splits)
    assert_near(out[..., :6], [0, 0, 1 / 4, 1 / 4, 1 / 4, 1 / 4])
    assert_near(lse, math.log(4))


@pytest.mark.parametrize("splits", [None, 1, 3])
def test_very_low_scores_are_not_masked(backend, splits):
    k, v = FP16.random_kv(1, 300)
    paged = filled(FP16, [300], kv=(k.fill_(-32), v))
    out, _ = paged.attend(FP16.random_q(1, 1, heads=2).fill_(64), backend, splits=splits)
    assert_near(out[0, 0], v[0].float().mean(0))


@pytest.mark.parametrize("queries", [1, CHUNK])
def test_static_scales_of_a_quarter_and_a_half(backend, queries):
    """The last query's logits are 0 and ln 3, and the values are 4 and 8."""
    store = STORES["e4m3 by tensor"]
    k, v = (torch.tensor(x, device=DEVICE).view(1, 2, 1, 1).expand(1, 2, 2, 64) for x in ([0.0, 4.0], [8.0, 16.0]))
    kv = [octile.Quantized(x.to(store.dtype), x.new_tensor(scale)) for x, scale in ((k, 0.25), (v, 0.5))]
    out, lse = filled(store, [2], kv=kv).attend(store.random_q(1, queries).fill_(1), backend, scale=math.log(3) / 64)
    assert_near(out[0, -1] / 7, 1)
    assert_near(lse[..., -1], math.log(4))
