"""The property that 8-bit operands take every feature, shape and stride that 16-bit ones do.

Each feature meets all three 8-bit, Q and K only, and K and V only, at least once.
"""

import random

import pytest
import torch
from support.eight_bit import INT8, Mix, all_three
from support.feature_draws import DRAWS, Traits, draw_call
from support.machine import INTERPRETED, thorough_case
from support.quant_oracle import E4M3, E5M2

HALF, BF16 = torch.half, torch.bfloat16
# The operands, their form, their mask, and the other traits.
POOL = [
    (all_three(E4M3, "number", (128, 128)), "whole", "causal", {"bias_dtype": HALF, "sinks": True}),
    (
        all_three(E4M3, "entry", (80, 80), HALF),
        "padded",
        "causal window",
        {"alibi": True, "softcap": True, "dropout": "recorded", "skip_short": True},
    ),
    (
        Mix((E5M2, "token"), (E5M2, "head"), (E4M3, "channel")),
        "packed",
        "full",
        {"bias_dtype": torch.bool, "hooks": ("score", "mask"), "column_major_v": True},
    ),
    (
        all_three(INT8, "token", (192, 128), torch.float32),
        "packed",
        "causal",
        {"bias_dtype": torch.float32, "bias_form": "misaligned", "softcap": True, "dropout": "unrecorded"},
    ),
    (Mix((INT8, "token"), (INT8, "row"), (E5M2, "tensor")), "padded", "window", {"hooks": ("query",), "sinks": True}),
    (
        Mix((INT8, "head"), (INT8, "token"), HALF, (256, 256)),
        "packed",
        "window",
        {"bias_dtype": HALF, "bias_form": "of each key", "alibi": True, "sinks": True, "skip_short": True},
    ),
    (
        Mix((E4M3, "token"), (E4M3, "tensor"), BF16, (96, 96)),
        "whole",
        "full",
        {"bias_dtype": torch.bool, "softcap": True, "hooks": ("query", "score", "mask"), "dropout": "unrecorded"},
    ),
    (
        Mix(BF16, (E4M3, "head"), (E4M3, "token"), (32, 32)),
        "packed",
        "causal",
        {"bias_dtype": HALF, "alibi": True, "softcap": True, "sinks": True, "dropout": "recorded"},
    ),
    (
        Mix(HALF, (INT8, "token"), (E5M2, "channel"), (128, 64)),
        "padded",
        "full",
        {"bias_dtype": torch.bool, "hooks": ("query", "score", "mask"), "skip_short": True},
    ),
]


@pytest.mark.parametrize("number", [thorough_case(n) if n % 2 else n for n in range(len(POOL))])
def test_random_features(backend, number):
    mix, form, mask, features = POOL[number]
    traits, rng = Traits(form, mix.dims, mask, **features), random.Random(number)
    for draw in range(1 if INTERPRETED else DRAWS):
        qkv, options = draw_call(rng, traits, torch.half)
        print(f"draw {draw} of {mix}, {traits}: {[tuple(x.shape) for x in qkv]}")  # shown on a failure
        mix.check(mix.operands(qkv, options.get("layout", "bshd")), backend, into=draw % 2 == 1, **options)
