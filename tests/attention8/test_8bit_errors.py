"""A wrong mix of 8-bit operands and options raises before anything is launched, and the message names the argument."""

import pytest
import torch
from support.attention import batched_qkv
from support.eight_bit import INT8, Mix, all_three
from support.hooks import random_variant
from support.quant_oracle import E4M3, E5M2
from support.refusals import assert_refused

import octile

HALF, FP8, INTEGERS = torch.half, (E4M3, "tensor"), (INT8, "tensor")
PLAIN, ALL_FP8, ALL_INT8 = Mix(HALF, HALF, HALF), Mix(FP8, FP8, FP8), Mix(INTEGERS, INTEGERS, INTEGERS)
QUERY_HOOK = random_variant(2, ["query"])

# The operands, the options, then what the message must mention.
MISTAKES = {
    "only q": (Mix(FP8, HALF, HALF), {}, "k"),
    "only k": (Mix(HALF, FP8, HALF), {}, "k"),
    "only v": (Mix(HALF, HALF, FP8), {}, "v"),
    "only q and v": (Mix(FP8, HALF, FP8), {}, "k"),
    "q and k differ": (Mix(FP8, INTEGERS, FP8), {}, "k", "int8", "float8_e4m3fn"),
    "q by channel": (Mix((E4M3, "channel"), FP8, FP8), {}, "q", "scale"),
    "k by channel": (Mix(HALF, (E4M3, "channel"), FP8), {}, "k", "scale"),
    "int8 output": (ALL_INT8, {"out_dtype": INT8}, "out_dtype", "int8"),
    "compute in e5m2": (PLAIN, {"compute": E5M2}, "compute", "int8"),
    "compute is text": (PLAIN, {"compute": "int8"}, "compute"),
    "compute from fp32": (Mix(*[torch.float32] * 3), {"compute": INT8}, "compute", "float32"),
    "compute from 8 bits": (ALL_INT8, {"compute": INT8}, "compute"),
    "compute with 8-bit k and v": (Mix(HALF, FP8, FP8), {"compute": E4M3}, "compute"),
    "compute with a query hook": (PLAIN, {"compute": INT8, "variant": QUERY_HOOK}, "compute", "query"),
    "probs_scale with 16 bits": (PLAIN, {"probs_scale": 0.01}, "probs_scale"),
    "probs_scale with a 16-bit q": (Mix(HALF, FP8, FP8), {"probs_scale": 0.01}, "probs_scale"),
    "probs_scale with a 16-bit v": (Mix(FP8, FP8, HALF), {"probs_scale": 0.01}, "probs_scale"),
    "probs_scale with v by token": (all_three(INT8, "token"), {"probs_scale": 0.01}, "probs_scale", "token"),
    "probs_scale with a query hook": (ALL_FP8, {"probs_scale": 0.01, "variant": QUERY_HOOK}, "probs_scale", "query"),
    "probs_scale overflows e4m3": (ALL_FP8, {"probs_scale": 1 / 500}, "probs_scale"),
    "probs_scale above 1": (ALL_FP8, {"probs_scale": 2.0}, "probs_scale"),
    "probs_scale is 0": (ALL_INT8, {"probs_scale": 0.0}, "probs_scale"),
    "probs_scale is negative": (ALL_INT8, {"probs_scale": -0.01}, "probs_scale"),
    "probs_scale is NaN": (ALL_INT8, {"probs_scale": torch.nan}, "probs_scale"),
    "probs_scale is text": (ALL_INT8, {"probs_scale": "0.01"}, "probs_scale"),
}


def arguments(mix):
    return dict(zip("qkv", mix.operands(batched_qkv(5, 7, batch=2)), strict=True))


@pytest.mark.parametrize("case", MISTAKES)
def test_mistake(case):
    mix, options, *mentions = MISTAKES[case]
    assert_refused(octile.attention, arguments(mix) | options, *mentions)


@pytest.mark.parametrize("name", "qkv")
def test_block_scales(name):
    good = arguments(ALL_FP8)
    data = good[name].data
    blocks = octile.Quantized(data, torch.ones((*data.shape[:-1], 2), device=data.device), (1, 32))
    assert_refused(octile.attention, good | {name: blocks}, name, "block")


def test_v_by_token_and_channel():
    good = arguments(ALL_FP8)
    v = octile.Quantized(good["v"].data, torch.ones_like(good["v"].data, dtype=torch.float32))
    assert_refused(octile.attention, good | {"v": v}, "v", "scale")


def test_codes_without_a_scale():
    assert_refused(octile.attention, {name: x.data for name, x in arguments(ALL_FP8).items()}, "q", "float8_e4m3fn")
