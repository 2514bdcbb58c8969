"""A wrong call to `packed_attention` raises before anything is launched, and the message names the argument."""

import pytest
import torch
from support.attention import back_to_back, sequences
from support.eight_bit import INT8
from support.encoder import in_layout, random_fused
from support.refusals import assert_refused
from support.tensors import indices, randn

import octile


def interleaved(**kind):
    return {"qkv": in_layout(random_fused(9, **kind), "interleaved"), "layout": "interleaved"}


# What to change in a good call with qkv [9, 3, 2, 64], then what the message must mention.
MISTAKES = {
    "qkv is a tuple": (lambda: {"qkv": randn(3, 9, 2, 64).unbind()}, "qkv", "tuple"),
    "qkv is flat": (lambda: {"qkv": randn(9, 384)}, "qkv"),
    "qkv has two parts": (lambda: {"qkv": randn(9, 2, 2, 64)}, "qkv", "3"),
    "codes without a scale": (lambda: {"qkv": randn(9, 3, 2, 64, dtype=INT8)}, "qkv", "int8"),
    "scales by channel": (lambda: {"qkv": random_fused(9, dtype=INT8, per="channel")}, "scale", "last axis"),
    "unknown layout": (lambda: {"layout": "bshd"}, "layout", "bshd", "t3hd"),
    "t3hd given as th3d": (lambda: {"layout": "th3d"}, "qkv", "th3d"),
    "t3hd given as interleaved": (lambda: {"layout": "interleaved"}, "qkv", "interleaved"),
    "panels of 16": (lambda: {"qkv": randn(3, 2, 4, 9, 16), "layout": "interleaved"}, "qkv", "32"),
    "seqs is a bare tensor": (lambda: {"seqs": indices([0, 9])}, "seqs", "Sequences"),
    "seqs has no starts": (lambda: {"seqs": sequences(lengths=[9])}, "seqs", "starts"),
    "out has another shape": (lambda: {"out": randn(9, 128)}, "out"),
    "out is not interleaved": (lambda: interleaved() | {"out": randn(9, 2, 64)}, "out"),
    "interleaved with compute": (lambda: interleaved() | {"compute": INT8}, "compute", "interleaved"),
    "interleaved with groups": (
        lambda: interleaved() | {"quant": octile.Quant(INT8, group=64)},
        "group",
        "interleaved",
    ),
    "probs_scale with 16 bits": (lambda: {"probs_scale": 1 / 127}, "probs_scale"),
    "probs_scale with scales by token": (
        lambda: {"qkv": random_fused(9, dtype=INT8, per="token"), "probs_scale": 1 / 127},
        "probs_scale",
    ),
    "unknown back end": (lambda: {"backend": "tensorrt"}, "backend", "tensorrt"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistake(case):
    changes, *mentions = MISTAKES[case]
    assert_refused(
        octile.packed_attention, {"qkv": random_fused(9), "seqs": back_to_back([4, 5])} | changes(), *mentions
    )


def test_starts_past_the_end_are_refused_on_the_cpu():
    seqs = octile.Sequences(torch.tensor([0, 4, 10]))
    with pytest.raises(ValueError, match="seqs"):
        octile.packed_attention(random_fused(9).cpu(), seqs, backend="reference")
