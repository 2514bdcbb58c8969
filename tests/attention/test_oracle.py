"""The oracle and the checks that every other test trusts are themselves pinned here."""

import pytest
import torch
from support.attention import assert_attention, batched_qkv
from support.guards import Guarded
from support.oracle import as_bhsd, naive_attention, visible_keys
from torch.nn.functional import scaled_dot_product_attention


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "picture"),
    [
        (2, 4, {"causal": True}, "xxx. xxxx"),
        (2, 4, {"causal": True, "align": "top_left"}, "x... xx.."),
        (3, 2, {"causal": True}, ".. x. xx"),
        (2, 5, {"window": (1, 0)}, "..xx. ...xx"),
        (2, 5, {"window": (0, 2), "align": "top_left"}, "xxx.. .xxx."),
        (2, 4, {"window": (1, 3), "causal": True}, ".xx. ..xx"),
        (2, 3, {"window": (0, -1)}, ".xx ..x"),
    ],
)
def test_visible_keys(queries, keys, mask, picture):
    assert visible_keys(queries, keys, **mask).tolist() == [[mark == "x" for mark in row] for row in picture.split()]


@pytest.mark.parametrize("causal", [False, True])
def test_oracle_equals_sdpa(causal):
    q, k, v = (x.cpu() for x in batched_qkv(9, 14, batch=2, heads=6, kv_heads=2, v_dim=24, dtype=torch.float64))
    expected = scaled_dot_product_attention(*map(as_bhsd, (q, k, v)), is_causal=causal, enable_gqa=True)
    torch.testing.assert_close(as_bhsd(naive_attention(q, k, v, causal=causal, align="top_left").out), expected)


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_one_wrong_row_is_noticed(factor):
    qkv = batched_qkv(200, 200)
    exact = naive_attention(*qkv)
    out, lse = exact.out.half(), exact.lse.float()
    assert_attention((out, lse), *qkv)
    out[0, 150, 1] *= factor
    with pytest.raises(AssertionError, match="1 of 400 rows"):
        assert_attention((out, lse), *qkv)


@pytest.mark.parametrize("stray", [-1, 3, 8])
def test_one_stray_write_is_noticed(stray):
    guarded = Guarded((2, 4), torch.float16, view=lambda tensor: tensor[:, :3])
    guarded.tensor.zero_()
    guarded.assert_guards_intact()
    guarded.tensor.as_strided((), (), guarded.tensor.storage_offset() + stray).zero_()
    with pytest.raises(AssertionError, match=f"first at {stray}"):
        guarded.assert_guards_intact()
