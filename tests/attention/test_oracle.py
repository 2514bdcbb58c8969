"""The oracle and the checks that every other test trusts are themselves pinned here."""

import pytest
import torch
from support.attention import assert_attention, batched_qkv
from support.features import random_bias
from support.guards import Guarded
from support.oracle import as_bhsd, naive_attention, visible_keys
from support.philox import dropout_bytes, philox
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


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool], ids=str)
def test_oracle_equals_sdpa_with_a_bias(dtype):
    q, k, v = (x.cpu() for x in batched_qkv(9, 14, batch=2, heads=3, dtype=torch.float64))
    bias = random_bias(3, 9, 14, dtype=dtype).cpu()
    expected = scaled_dot_product_attention(*map(as_bhsd, (q, k, v)), bias)
    torch.testing.assert_close(as_bhsd(naive_attention(q, k, v, bias=bias).out), expected)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
    ids=["zeros", "ones", "pi"],
)
def test_philox_gives_random123s_known_answers(counter, key, words):
    assert list(philox(counter, key)) == words


def test_one_dropout_byte_by_hand():
    w0, w1, _, _ = philox((5, 4, 2, 1), (7, 6))
    words = philox((8 + 3, 16 + 1, w0, w1), (7, 6))  # j = 64 + 5 · 8 + 3 and i = 2 · 16 + 8 + 1, so byte 8 + 5
    assert dropout_bytes(6 << 32 | 7, 4 << 32 | 5, [2], 2, 42, 108)[0, 1, 41, 107] == int(words[3]) >> 8 & 255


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
