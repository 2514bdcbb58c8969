"""The property that any combination of features, shapes and strides equals the reference and the oracle.

A combination of features is a compilation on a GPU, so there is a fixed pool of them, and all else is drawn for each.
"""

import random

import pytest
import torch
from support.attention import check_attention, skip_if_unsupported
from support.feature_draws import DRAWS, FORMS, Traits, draw_call
from support.machine import rounded_rightly_here, thorough_case

MIXES = 12
TRAITS = {
    "form": list(FORMS),
    "dtype": [torch.float16] * 6 + [torch.bfloat16] * 5 + [torch.float32],
    "dims": [
        (64, 64),
        (128, 128),
        (32, 32),
        (96, 96),
        (192, 128),
        (256, 256),
        (40, 72),
        (160, 160),
        (128, 128),
        (64, 64),
        (80, 80),
        (21, 260),
    ],
    "mask": ["full", "causal", "window", "causal window"],
    "bias_dtype": [None, torch.float16, torch.bool, torch.float32],
    "bias_form": ["aligned", "misaligned", "transposed", "of each key"],
    "alibi": [False, True],
    "softcap": [False, True],
    "sinks": [False, True],
    "hooks": [(), (), ("score",), ("mask",), ("query", "score", "mask"), ("query", "mask")],
    "dropout": [None, None, "unrecorded", "recorded"],
    "column_major_v": [False, False, True],
    "skip_short": [False, False, True],
}


def pool_of_mixes(rng):
    """Each trait's values are dealt out evenly, so none is missed."""
    dealt = [rng.sample(values * (MIXES // len(values)), MIXES) for values in TRAITS.values()]
    return [Traits(**dict(zip(TRAITS, values, strict=True))) for values in zip(*dealt, strict=True)]


POOL = pool_of_mixes(random.Random(0))


@pytest.mark.parametrize("number", [thorough_case(n) if n % 3 else n for n in range(MIXES)])
def test_random_features(backend, number):
    mix, rng = POOL[number], random.Random(number)
    dtype = rounded_rightly_here(mix.dtype)
    skip_if_unsupported(backend, dtype, *mix.dims)
    for draw in range(DRAWS):
        qkv, options = draw_call(rng, mix, dtype)
        print(f"draw {draw} of {mix}: {[tuple(x.shape) for x in qkv]}")  # shown on a failure
        check_attention(*qkv, backend, against_reference=backend != "reference", **options)
